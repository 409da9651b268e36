"""What results may depend on besides their inputs."""

import functools
from pathlib import Path

import torch
import triton

from samebits.cpu.fixed import compiled
from samebits.ops.launch import pick_device, target_of

# Raised by any change to the bits of a result.
NUMERICS_VERSION = 5
# What names a processor model on x86, and then on Arm.
_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")


@functools.cache
def _processor() -> str:
    """The vendor and model, by which torch's maths libraries choose their code."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return ".".join(fields[name].lower() for name in _MODEL_FIELDS if name in fields)


def fingerprint(device: torch.device | str | None = None) -> str:
    """A name for the arithmetic of `device`. Equal inputs give equal bits under one fingerprint."""
    target = target_of(pick_device(device))
    if target is None:
        kind = torch.backends.cpu.get_cpu_capability().lower()
        if compiled("vectors").PAIRS:
            kind += "bf16"
        return f"cpu-{_processor()}-{kind}-torch{torch.__version__}-n{NUMERICS_VERSION}"
    return f"sm{target.arch}-triton{triton.__version__}-n{NUMERICS_VERSION}"
