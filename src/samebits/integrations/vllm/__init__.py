"""A plugin for vLLM. Each of its processes calls `register`, which adds a name and selects nothing."""

from importlib import metadata
from typing import Any

BACKEND = "SAMEBITS"
WORKER = f"{__name__}.worker.Worker"
RELEASE = "0.36"


def fits(version: str) -> bool:
    return version.split(".")[:2] == RELEASE.split(".")


def register() -> None:
    """Another release of vLLM is left alone, since an error here would stop those who never select us."""
    if fits(metadata.version("vllm")):
        backend_member()


def backend_member() -> Any:
    """Our entry in vLLM's enumeration of attention backends, added on first use."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if BACKEND not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(BACKEND, f"{__name__}.backend.Backend")
        # A spawned process unpickles its config before it loads any plugin.
        member.__reduce_ex__ = lambda protocol: (backend_member, ())
    return AttentionBackendEnum[BACKEND]
