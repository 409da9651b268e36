"""Send ops on CPU tensors to the kernels, in place of the CPU back end."""

import contextlib
import sys
from unittest import mock

from samebits.ops import launch


def forget_plans():
    for name, module in list(sys.modules.items()):
        if name.startswith(("samebits.ops.", "samebits.formats.")) and hasattr(module, "_plan"):
            module._plan.cache_clear()


@contextlib.contextmanager
def routed_to(target):
    forget_plans()
    try:
        with mock.patch.object(launch, "target_of", lambda device: target):
            yield
    finally:
        forget_plans()
