"""Which of a model's BF16 matrices are packed. It changes no result."""

from samebits.ops.launch import Target

# Below this, a product's time goes on starting and finishing, and not on reading weights.
LEAST_BYTES = 8 << 20


def worth_packing(n: int, k: int, target: Target | None, *, normed: bool, experts: bool) -> bool:
    """For a matrix [N, K], or for a stack of `experts` of that shape. The CPU's target is None.

    `normed` says that `linear` is asked to normalise its input.
    """
    if target is None or target.arch != 90 or k % 8:
        return False
    return experts or 2 * n * k >= LEAST_BYTES
