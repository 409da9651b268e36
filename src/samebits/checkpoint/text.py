"""A checkpoint's tokenizer, and the tokens that end a text."""

import warnings

from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from samebits.checkpoint.files import CONFIG, GENERATION_CONFIG, VOCABULARIES, Files
from samebits.text import Vocabulary
from samebits.text.vocabulary import decoder_types

_TOKENIZER = "tokenizer.json"
# These hold only part of a tokenizer. The rest is in code that comes with the checkpoint or from its makers.
_UNREAD_VOCABULARIES = ("tekken.json", "tiktoken.model")


def read_tokenizer(files: Files) -> PreTrainedTokenizerBase | None:
    if not any(map(files.has, VOCABULARIES)):
        # From the Hub, files that are not read are not downloaded either.
        if files.commit or any(map(files.has, _UNREAD_VOCABULARIES)):
            warnings.warn(
                f"{files.name} has no tokenizer.json, and a {' or '.join(_UNREAD_VOCABULARIES)} is not read, "
                "so it takes only token ids; add a tokenizer.json to a copy of its folder to use text",
                stacklevel=2,
            )
        return None
    try:
        return _load_tokenizer(files)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer of {files.name} cannot be loaded: {reason}") from error


def _load_tokenizer(files: Files) -> PreTrainedTokenizerBase:
    # Where mistral_common is installed, transformers would prefer its tokenizer, which has no chat template.
    tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False, mistral_format=False)
    if isinstance(tokenizer, TokenizersBackend) and (
        Vocabulary(tokenizer).byte_level or not _is_byte_level(files)
    ):
        return tokenizer
    # The class that the checkpoint names does not fit its file: LlamaTokenizer, for one, treats any
    # vocabulary as SentencePiece's. This class takes the file as it is.
    return TokenizersBackend.from_pretrained(files.folder)


def _is_byte_level(files: Files) -> bool:
    # A large file takes far longer to parse than to search.
    if not files.has(_TOKENIZER) or b'"ByteLevel"' not in (files.folder / _TOKENIZER).read_bytes():
        return False
    return "ByteLevel" in decoder_types(files.json(_TOKENIZER).get("decoder"))


def read_stop_tokens(files: Files, tokenizer: PreTrainedTokenizerBase | None) -> frozenset[int]:
    """Every end-of-text id. Chat models often name their end-of-turn token in just one of three places."""
    tokens = [] if tokenizer is None else [tokenizer.eos_token_id]
    for name in (CONFIG, GENERATION_CONFIG):
        content = files.json(name)
        given = content.get("eos_token_id", (content.get("text_config") or {}).get("eos_token_id"))
        listed = given if isinstance(given, list) else [given]
        if not all(isinstance(token, int | None) for token in listed):
            raise ValueError(f"eos_token_id in {name} is {given!r}; it must be an integer or a list of them")
        tokens += listed
    return frozenset(token for token in tokens if token is not None)
