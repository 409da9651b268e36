"""The one place that names Gluon's API, which still changes between releases of Triton."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "mma_v2",
    "warpgroup_mma",
    "warpgroup_mma_init",
    "warpgroup_mma_wait",
]

copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
block_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


def in_gluon(_semantic: object = None) -> gl.constexpr:
    """Whether the kernel that is being compiled is a Gluon kernel. The compiler passes the argument."""
    return gl.constexpr(hasattr(_semantic, "convert_layout"))


# Unlike `tl.core.builtin`, the bare mark lets the interpreter call it too.
in_gluon.__triton_builtin__ = True  # type: ignore[attr-defined]
