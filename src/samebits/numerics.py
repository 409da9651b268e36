"""What results may depend on besides their inputs."""

import torch
import triton

from samebits.ops.launch import pick_device, target_of
from samebits.reference.fixed import compiled

# Raised by any change to the bits of a result.
NUMERICS_VERSION = 5


def fingerprint(device: torch.device | str | None = None) -> str:
    """A name for the arithmetic of `device`. Equal inputs give equal bits under one fingerprint."""
    target = target_of(pick_device(device))
    if target is None:
        kind = torch.backends.cpu.get_cpu_capability().lower()
        if compiled("vectors").PAIRS:
            kind += "bf16"
        return f"cpu-{kind}-torch{torch.__version__}-n{NUMERICS_VERSION}"
    return f"sm{target.arch}-triton{triton.__version__}-n{NUMERICS_VERSION}"
