"""The tensors of the ops that apply penalties, as the kernels and the CPU back end both take them.

A slot has one int32 word for each token of the vocabulary. From its lowest bit, a word holds the token's
count in the output, a mark for a token of the prompt, a mark for a stop token, and the index of its bias.
"""

from typing import Any, NamedTuple

# A count stays at this value once it gets there.
MAX_COUNT = (1 << 19) - 1
IN_PROMPT, IS_STOP = 1 << 19, 1 << 20
BIAS_SHIFT, BIAS_MASK = 21, (1 << 11) - 1


class ProcessArgs(NamedTuple):
    """There is a row for each node of each sequence, and a plain step has one node: see `draft_args`."""

    logits: Any  # float32 [R, V], whose rows are contiguous
    out: Any  # the same
    words: Any  # contiguous [slots, V]
    biases: Any  # contiguous float32 [slots, values], where index 0 holds 0
    slot: Any  # [R], as are the next six
    processed: Any  # 0 in a row whose logits are only copied
    length: Any  # the tokens ahead of the one to be picked, those of the node's path included
    min_length: Any  # stop tokens are banned while `length` is less
    presence_penalty: Any
    frequency_penalty: Any
    repetition_penalty: Any
    tokens: Any = None  # contiguous [S, nodes] drafts. The words count a sequence's first node already.
    mask: Any = None  # None for a chain
    allowed: Any = None  # [masks, words]: a grammar's bit for each token, from the lowest bit of a word
    allowed_row: Any = None  # [R]: a row's index into `allowed`, or -1 if it may pick any token


class CountArgs(NamedTuple):
    words: Any
    slot: Any  # [S]
    processed: Any  # [S]
    tokens: Any  # [S, nodes]: each sequence's new tokens, and then -1
