"""Inputs that are the same under every release of torch and NumPy, and on every device."""

import zlib

import numpy as np
import torch

from tests.support.checkpoints import edited_tensors


class Draw:
    """Only the raw bits of a NumPy generator are promised to stay the same, so all values come from those."""

    def __init__(self, name, device):
        self.device, self._bits = device, np.random.PCG64(zlib.crc32(name.encode()))

    def _words(self, shape):
        return self._bits.random_raw(int(np.prod(shape))).reshape(shape)

    def ints(self, low, high, *shape, dtype=torch.int32):
        return torch.tensor((self._words(shape) % (high - low)).astype(np.int64) + low).to(self.device, dtype)

    def values(self, *shape, dtype=torch.bfloat16, scale=1.0, mean=0.0):
        """Bell-shaped, with a spread of about `scale`."""
        quarters = self._words(shape)[..., None].view(np.uint16).sum(-1, dtype=np.int64)
        real = (quarters - 2 * 65535) / 37837 * scale + mean
        return torch.tensor(real, dtype=torch.float32).to(dtype).to(self.device)

    def scales(self, *shape, mean):
        return self.values(*shape, dtype=torch.float32, scale=mean / 5, mean=mean)


def refill(folder):
    """Give a checkpoint's tensors values that follow from their names."""
    with edited_tensors(folder) as tensors:
        for name, old in tensors.items():
            draw, shape = Draw(name, "cpu"), old.shape
            if old.dtype == torch.uint8:
                tensors[name] = draw.ints(
                    *(120, 123) if "scales" in name else (0, 256), *shape, dtype=old.dtype
                )
            elif "scale" in name:
                tensors[name] = draw.scales(*shape, mean=1 / 16).to(old.dtype)
            else:
                scale = 1.0 if old.itemsize == 1 else 0.25 if old.dim() == 1 else 1 / 12
                tensors[name] = draw.values(*shape, dtype=old.dtype, scale=scale, mean=float("norm" in name))
    return folder
