"""Which of a model's BF16 matrices are packed. It changes no result."""

from samebits.ops.launch import Target

# Below this, a product's time goes on starting and finishing, and not on reading weights.
LEAST_BYTES = 48 << 20
# A step reads several experts in one kernel, so each may be smaller. Gate and up count as a matrix each.
LEAST_EXPERT_BYTES = 2 << 20


def worth_packing(n: int, k: int, target: Target | None, *, experts: bool) -> bool:
    """For a matrix [N, K], or for a stack of `experts` of that shape. The CPU's target is None."""
    if target is None or target.arch != 90 or k % 8:
        return False
    return 2 * n * k >= (LEAST_EXPERT_BYTES if experts else LEAST_BYTES)
