"""Control tokens, which give a chat its structure, and an encoder that takes them only where it is told."""

import re
import secrets
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from samebits.text.vocabulary import any_of

# Many tokenizers do not flag these as special: <|im_start|>, <think>, [TOOL_CALLS], <user> and their like.
_CONTROL_FORM = re.compile(
    r"<[|\uff5c].*>|[<\[].*(think|tool|system|user|assistant|turn).*[>\]]", re.IGNORECASE
)
# A template may print an added token that is only a word, a space or punctuation, and that is not markup.
_MARKUP_FORM = re.compile(r"[^\w\s].*\w.*")
# The tags round a model's tool calls, as opposed to those round a tool's result.
_TOOL_CALL_TAG = re.compile(r"tool(?!.(response|result|output))|arg_(key|value)", re.IGNORECASE)


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that end a text or that frame a chat."""

    def __init__(self, tokenizer: Any, template: str, stop_tokens: Collection[int]) -> None:
        self._backend, self._unknown = tokenizer.backend_tokenizer, tokenizer.unk_token_id
        self._added: dict[int, AddedToken] = self._backend.get_added_tokens_decoder()
        self.ids = {
            token.content: index
            for index, token in self._added.items()
            if token.content.strip()
            and (
                token.special
                or index in stop_tokens
                or _CONTROL_FORM.fullmatch(token.content)
                or (_MARKUP_FORM.fullmatch(token.content) and token.content in template)
            )
        }
        self._id_set = frozenset(self.ids.values())
        self._pattern = re.compile(f"({any_of(self.ids)})")
        # A model writes these within its own turn, and they come back in its messages.
        self.assistant_tags = {
            text
            for text, index in self.ids.items()
            if "think" in text.lower() or (_TOOL_CALL_TAG.search(text) and not self._added[index].special)
        }

    def split(self, text: str) -> list[str]:
        """Runs of text at the even places, and the control tokens between them at the odd places."""
        return self._pattern.split(text)

    def agree(self, parts: Sequence[str], ids: Sequence[int]) -> bool:
        """Whether the control tokens in `ids` are just those at the odd places of `parts`."""
        return [token for token in ids if token in self._id_set] == [self.ids[text] for text in parts[1::2]]

    def encode(self, parts: Sequence[str]) -> list[int]:
        """The ids of `parts`, in which a run of text is plain text whatever it spells."""
        tokenizer, alias, real_ids = self._aliased
        text = "".join(alias + part if place % 2 else part for place, part in enumerate(parts))
        ids: list[int] = []
        for token in tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in self._id_set and token != self._unknown:
                # The model's own vocabulary holds this control token, and its merges reached it.
                letters = self._added[token].content
                ids += [piece.id for letter in letters for piece in tokenizer.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, str, dict[int, int]]:
        """A tokenizer that knows control tokens only behind a secret prefix, the prefix, and their real ids.

        It shares the real one's model. A whole chat goes through it at once, because how a run of text is
        encoded depends on what stands beside it.
        """
        tokenizer, alias = Tokenizer(self._backend.model), f"\0{secrets.token_hex(16)}"
        tokenizer.normalizer = self._backend.normalizer
        tokenizer.pre_tokenizer = self._backend.pre_tokenizer
        renamed = {
            index: AddedToken(
                alias + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if index in self._id_set
            else token
            for index, token in self._added.items()
        }
        tokenizer.add_tokens(list(renamed.values()))
        new_ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        real_ids = {new_ids[token.content]: index for index, token in renamed.items()}
        return tokenizer, alias, real_ids
