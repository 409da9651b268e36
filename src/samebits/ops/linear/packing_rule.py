"""Which of a model's BF16 matrices are packed. It changes no result."""

from samebits.ops.launch import Target
from samebits.ops.linear.rule import Problem

# Below this, a product's time goes on starting and finishing, and not on reading weights.
LEAST_BYTES = 48 << 20


def worth_packing(n: int, k: int, target: Target | None, *, experts: bool) -> bool:
    """For a matrix [N, K], or for a stack of `experts` of that shape. The CPU's target is None.

    Experts, and weights with several segments, are faster packed on few rows but a fifth slower on many.
    """
    if target is None or target.arch != 90 or k % 8 or experts:
        return False
    return 2 * n * k >= LEAST_BYTES and Problem(1, n, k).segments == 1
