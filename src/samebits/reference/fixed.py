"""The types that sums are done in, and what keeps their order from changing with the number of rows."""

import torch
import torch.nn.functional as F

# BLAS may pick its order by a call's shapes, strides and alignment, so none of them may follow the batch.
# torch allocates on 64-byte boundaries, which steps of this many elements keep to.
ALIGNMENT = 16
# torch sums a contiguous row in an order set by its length, until a lone row is long enough (32,768) to be
# shared among threads.
LONGEST_SUM = 1 << 14


def wide_type(x: torch.Tensor) -> torch.dtype:
    """The type that arithmetic is done in: float64 stays, and all else becomes float32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def untracked(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.requires_grad else x


def widen(x: torch.Tensor) -> torch.Tensor:
    """x in its `wide_type`, which may be x itself."""
    return untracked(x if x.dtype == torch.float64 else x.float())


def row_sum(x: torch.Tensor) -> torch.Tensor:
    """Sum the last dimension, which stays as one column."""
    if x.shape[-1] > LONGEST_SUM:
        pieces = F.pad(x, (0, -x.shape[-1] % LONGEST_SUM)).unflatten(-1, (-1, LONGEST_SUM))
        return row_sum(row_sum(pieces)[..., 0])
    return x.contiguous().sum(-1, keepdim=True)


def aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """A wide copy of x [M, K] whose rows are contiguous, and all aligned alike."""
    k = x.shape[1]
    rows = torch.empty_strided(x.shape, (k + -k % ALIGNMENT, 1), dtype=wide_type(x), device=x.device)
    return rows.copy_(untracked(x))
