"""The tensors of the ops in a step with drafts, as the kernels and the CPU back end both take them.

A sequence's nodes are its last token and then its drafts, with a parent before its children. A path lists
nodes by depth, and then has -1. A sequence of length 0 is padding.
"""

from typing import Any, NamedTuple

# The nodes that one word of `attention`'s draft mask holds.
MAX_NODES = 32
# An outcome is a token, the bits of its log-probability, and the node after which it was picked.
OUTCOME_WORDS = 3
# A match is of up to this many of the last tokens, within this many of the last positions.
SUFFIX, HISTORY = 8, 8192
# Each place of a row's shortlist has the best of the tokens whose ids leave that remainder.
SHORTLIST = 128
# A sequence's noise key starts as its seed, and each token makes it `key * KEY_FACTOR + token` modulo 2^64.
KEY_FACTOR = 0x5851F42D4C957F2D


class ProposeArgs(NamedTuple):
    history: Any  # [pages, page size]: tokens, where the cache has their keys
    page_table: Any
    last: Any  # each sequence's last token, which is not yet in its history
    lengths: Any
    tokens: Any  # a chain for each sequence, contiguous [S, nodes]


class LearnArgs(NamedTuple):
    history: Any
    page_table: Any
    seq_lens: Any  # with the nodes
    tokens: Any  # [S * nodes]
    paths: Any  # None if a sequence has one node


class ShortlistArgs(NamedTuple):
    logits: Any  # float32 [S, V], whose rows are contiguous
    tokens: Any  # contiguous [S * SHORTLIST]


class RescoreArgs(NamedTuple):
    logits: Any  # overwritten at `tokens`
    tokens: Any
    hidden: Any  # [S, K], ahead of the final norm. Its rows are contiguous, as are those of the next two.
    norm_weight: Any
    head_rows: Any  # [S * SHORTLIST, K]


class AdvanceArgs(NamedTuple):
    logits: Any  # float32 [S, V], whose rows are contiguous
    blocks: Any  # the scratch that sampling them has left on a GPU
    temperature: Any  # [S], as are the next five
    sample_index: Any
    tokens: Any  # the picks
    lengths: Any  # with `keys`, as the picks were sampled. Both are advanced in place past them.
    keys: Any
    starts: Any  # the lengths that the sequences have without their nodes
    picks: Any  # contiguous [S or more, MAX_NODES], by depth
    runners_up: Any  # the same, of the best other tokens under the same noise and no filter


class BranchArgs(NamedTuple):
    tokens: Any
    mask: Any
    lengths: Any  # [S * nodes]: each node's copy of its sequence's, advanced in place along its path
    keys: Any  # the same for noise keys


class AcceptArgs(NamedTuple):
    tokens: Any
    mask: Any
    picks: Any  # [S * nodes, 2]: the token sampled after each node, and the bits of its log-probability
    node_keys: Any  # [S * nodes]
    last: Any  # with `lengths` and `keys`, advanced in place
    lengths: Any
    keys: Any
    outcomes: Any  # contiguous [S, nodes, OUTCOME_WORDS], along each path


class MoveArgs(NamedTuple):
    cache: Any  # contiguous int32 [planes, pages, heads, page size, words]
    page_table: Any
    seq_lens: Any
    paths: Any
