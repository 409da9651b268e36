"""Small tokenizers of the two kinds that real models have."""

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CORPUS = "the quick brown fox jumps over the lazy dog, and then the naïve 猫 went home: yes, the end"
SPECIAL = ("<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]")
# Added tokens that are not flagged as special. The last two are ordinary text.
UNFLAGGED = ("<|sep|>", "<next>", "<think>", "</think>", "<tool_call>", "<tool_response>", "<table>", "\n\n")
CHANNEL_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|return|>")
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _wrapped(backend, template, special, frame):
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    backend.add_tokens([AddedToken(token, normalized=False) for token in UNFLAGGED])
    ends = [(token, backend.token_to_id(token)) for token in ("<s>", "</s>")]
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def byte_level(template=CHATML, special=SPECIAL, frame="<s> $A"):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=296, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([CORPUS], trainer)
    return _wrapped(backend, template, special, frame)


def sentencepiece(template=CHATML, special=SPECIAL, frame="<s> $A"):
    """Like Llama 2's: any character that it lacks falls back to bytes. Its merges can spell <s>."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁"), ("<", "s"), ("<s", ">")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abdehinorstuxyé<>|", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return _wrapped(backend, template, special, frame)


KINDS = (byte_level, sentencepiece)


def plain_ids(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def byte_ids(tokenizer, data):
    """One token for each byte."""
    if "<0x00>" in tokenizer.vocab:
        return tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in data])
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    return tokenizer.convert_tokens_to_ids([letters[byte] for byte in data])
