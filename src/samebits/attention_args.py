"""The tensors of one `attention` or `append_kv` call, as the kernels and the CPU back end both take them."""

from typing import Any, NamedTuple


class AttentionArgs(NamedTuple):
    """None stands for an argument not in use. A scale may be a float."""

    q: Any
    k_cache: Any
    v_cache: Any
    seq_lens: Any
    page_table: Any = None
    v_page_table: Any = None
    q_starts: Any = None
    k_scale: Any = None
    v_scale: Any = None
    draft_mask: Any = None
    k: Any = None  # k and v are the new tokens, which the call appends
    v: Any = None
    table: Any = None  # table, q_weight and k_weight are the tensors of a `Rope`
    q_weight: Any = None
    k_weight: Any = None
    q_scale: Any = None
    sinks: Any = None
    beam_indices: Any = None
    group_starts: Any = None  # with prefix_lens, the two parts of `shared_prefix`
    prefix_lens: Any = None
    out_scale: Any = None
    out: Any = None
    lse: Any = None
    states: Any = None  # scratch for the lanes' states, or the caller's `workspace` on the way in
