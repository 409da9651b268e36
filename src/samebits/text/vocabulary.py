"""The bytes that each token stands for."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from samebits.text.markers import Markers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others in order as letters past U+00FF."""
    letters = sorted(ByteLevel.alphabet())
    printable = {letter: ord(letter) for letter in letters if ord(letter) < 256}
    others = [byte for byte in range(256) if chr(byte) not in printable]
    return printable | dict(zip(letters[len(printable) :], others, strict=True))


_ALPHABET = _byte_level_alphabet()


def decoder_types(decoder: dict[str, Any] | None) -> set[str]:
    """The types of the steps in a decoder, which is given as it is in tokenizer.json."""
    if decoder is None:
        return set()
    return {decoder["type"]}.union(*map(decoder_types, decoder.get("decoders", ())))


def any_of(strings: Iterable[str]) -> str:
    """A regular expression for the longest of `strings` at a position. With none, it never matches."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


class Vocabulary:
    """A tokenizer's tokens as bytes. Each is worked out at its first use, so start-up stays cheap."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._decoder = decoder = self._backend.decoder
        types = decoder_types(decoder and json.loads(decoder.__getstate__()))
        self.byte_level, self._byte_fallback = "ByteLevel" in types, "ByteFallback" in types
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token.content: index for index, token in added.items() if token.special}
        self.special = frozenset(self.special_ids.values())
        self.markers = Markers({token.content: index for index, token in added.items()}, self.special_ids)
        # SentencePiece puts a space before a text as it encodes, and takes it off as it decodes.
        self.adds_space = decoder is None or decoder.decode(["\N{LOWER ONE EIGHTH BLOCK}a"]) == "a"
        self._bytes: dict[int, bytes] = {}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds the text of any special token."""
        return re.compile(any_of(self.special_ids))

    def token_bytes(self, token: int) -> bytes:
        """The token's bytes in the middle of a text. An id that only pads the model's vocabulary has none."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._decode(self._backend.id_to_token(token))
        return data

    def all_bytes(self, count: int) -> list[bytes]:
        """Those of the first `count` tokens, which are not kept."""
        return [self._decode(self._backend.id_to_token(token)) for token in range(count)]

    def _decode(self, piece: str | None) -> bytes:
        if piece is None:
            return b""
        if self.byte_level:
            # An added token is stored as plain text, which may lie outside the alphabet.
            return (
                bytes(map(_ALPHABET.__getitem__, piece)) if _ALPHABET.keys() >= {*piece} else piece.encode()
            )
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._decoder is None:
            return f" {piece}".encode()
        # The letter in front keeps the decoder from taking off the piece's leading space.
        return self._decoder.decode(["a", piece])[1:].encode()
