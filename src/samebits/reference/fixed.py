"""Sums whose order does not change with the number of rows, as torch's own matmul and `sum` do."""

import torch
import torch.nn.functional as F

TILE_ROWS = 8


def widen(x: torch.Tensor) -> torch.Tensor:
    """x in the type that arithmetic is done in: float64 stays, and all else becomes float32."""
    return x.detach() if x.dtype == torch.float64 else x.detach().float()


def tree_sum(x: torch.Tensor) -> torch.Tensor:
    """Sum the last dimension by adding its halves until one column is left."""
    x = F.pad(x, (0, (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]))
    while x.shape[-1] > 1:
        x = torch.add(*x.chunk(2, -1))
    return x[..., 0]


def to_tiles(a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """[..., M, K] as contiguous tiles [..., TILE_ROWS, K], the last one padded with zeros."""
    padded = F.pad(a, (0, 0, 0, -a.shape[-2] % TILE_ROWS))
    return tuple(tile.clone(memory_format=torch.contiguous_format) for tile in padded.split(TILE_ROWS, -2))


def tiled_matmul(tiles: tuple[torch.Tensor, ...], b: torch.Tensor, rows: int) -> torch.Tensor:
    """The first `rows` rows of a @ b, as one BLAS call of the same shape for each of a's tiles."""
    return torch.cat([tile @ b for tile in tiles], -2)[..., :rows, :]
