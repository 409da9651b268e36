"""The tensors and sizes of `delta_rule`, as the kernels and the CPU back end both take them.

Value heads are independent. Each has a *record* for each token: its float32 query, key and value after the
convolution, and then its decay, its update rate, and the dot of that query and key.
"""

from typing import Any, NamedTuple

# As a source, this slot stands for an empty state. As a target, it keeps nothing.
NO_SLOT = -1
# Added to the sum of squares of a query or a key.
UNIT_EPS = 1e-6
# A record's three scalars take this many floats, so that records start on cache lines.
SCALARS = 32


class DeltaArgs(NamedTuple):
    qkv: Any
    gate: Any  # None if only the state is wanted
    b: Any
    a: Any
    conv: Any
    a_log: Any
    dt_bias: Any
    norm: Any
    matrices: Any  # with `history`, None if there is no state
    history: Any
    q_starts: Any  # None if each token is a sequence
    sources: Any  # None if each sequence has the slot of its own index
    targets: Any  # None if they are the sources
    snapshot_counts: Any
    snapshot_slots: Any
    # The op makes these three, which are contiguous.
    records: Any = None  # float32 [T, Hv, record]
    reads: Any = None  # float32 [T, Hv, Dv]: the state times each query
    out: Any = None


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The columns of `qkv`."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def widths(self) -> list[int]:
        """The columns of `qkv`, `gate`, b and a."""
        return [self.channels, self.value_heads * self.value_dim, self.value_heads, self.value_heads]

    @property
    def inputs(self) -> int:
        """The columns of `qkv` that one value head reads."""
        return 2 * self.key_dim + self.value_dim

    @property
    def record(self) -> int:
        return self.inputs + SCALARS

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        """Of one slot, as is `history_shape`."""
        return self.value_heads, self.value_dim, self.key_dim

    @property
    def history_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.taps - 1, self.inputs
