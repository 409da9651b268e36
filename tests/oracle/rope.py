"""RoPE."""

import torch


def rotate(x, positions, rope):
    """Rotate x [T, H, D] by a `Rope`'s table, as a product of complex numbers."""
    x = x.double().clone()
    half = rope.table.shape[1] // 2
    real = rope.start + torch.arange(half) * (1 if rope.style == "neox" else 2)
    imaginary = real + (half if rope.style == "neox" else 1)
    z = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(
        *rope.table[positions, None].double().chunk(2, -1)
    )
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x
