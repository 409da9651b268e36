"""A tiny random checkpoint that takes text: it has a byte-level tokenizer and a chat template."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import TINY, save_tiny

CORPUS = "the quick brown fox jumps over the lazy dog, and then the other foxes went home to sleep it off"
TEMPLATE = (
    "{% if messages[-1].role == 'system' %}{{ raise_exception('the system cannot speak last') }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "assistant:{% if enable_thinking %} hmm{% endif %}"
)


def save_talker(folder):
    words = Tokenizer(models.BPE())
    words.pre_tokenizer, words.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"],
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words.train_from_iterator([CORPUS], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, eos_token_id=tokenizer.eos_token_id)
