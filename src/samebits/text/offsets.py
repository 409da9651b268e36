"""Where a string's tokens lie in it."""

from typing import Any


def token_offsets(tokenizer: Any, text: str) -> list[int]:
    """The offset of the character in which each token of `text` starts.

    Only the tokenizer knows these, because it may normalise a text or add spaces before it encodes it.
    """
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets, previous_end = [], 0
    for start, end in spans["offset_mapping"]:
        # Some tokenizers leave a token's leading spaces out of its span.
        offsets.append(min(start, previous_end))
        previous_end = end
    return offsets
