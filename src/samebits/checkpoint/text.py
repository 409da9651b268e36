"""A checkpoint's tokenizer, and the tokens that end a text."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from samebits.checkpoint.files import CONFIG, GENERATION_CONFIG, VOCABULARIES, Files


def read_tokenizer(files: Files) -> PreTrainedTokenizerBase | None:
    if not any(map(files.has, VOCABULARIES)):
        return None
    try:
        return AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        reason = " ".join(str(error).split())
        raise ValueError(f"the tokenizer of {files.name} cannot be loaded: {reason}") from error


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
