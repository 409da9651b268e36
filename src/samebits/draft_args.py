"""The tensors of the ops in a step with drafts, as the kernels and the reference both take them.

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
CANDIDATES = 7


class ProposeArgs(NamedTuple):
    history: Any  # [pages, page size]: tokens, where the cache has their keys
    candidates: Any  # [V, CANDIDATES]: each token's likeliest successors, best first
    page_table: Any
    last: Any  # each sequence's last token, which is not yet in its history
    lengths: Any
    tokens: Any  # these three are contiguous [S, nodes]
    depths: Any
    mask: Any  # None for a chain


class LearnArgs(NamedTuple):
    history: Any
    candidates: Any
    page_table: Any
    seq_lens: Any  # with the nodes
    tokens: Any  # [S * nodes]
    paths: Any  # None if a sequence has one node
    logits: Any  # None to leave the candidates alone


class AcceptArgs(NamedTuple):
    tokens: Any
    mask: Any
    picks: Any  # [S * nodes, 2]: the token sampled after each node, and the bits of its log-probability
    last: Any  # with `lengths`, advanced in place
    lengths: Any
    outcomes: Any  # contiguous [S, nodes, OUTCOME_WORDS], along each path


class MoveArgs(NamedTuple):
    cache: Any  # contiguous int32 [planes, pages, heads, page size, words]
    page_table: Any
    seq_lens: Any
    paths: Any
