"""What the tests of the commands share: sampling settings as options and as `SamplingParams`, and helpers."""

import json

from tokenizers import processors
from transformers import AutoTokenizer

import samebits as sb
from tests.support.talker import save_talker

SEEDED = ("--max-tokens", 5, "--temperature", 1, "--seed", 2)
PARAMS = sb.SamplingParams(max_tokens=5, temperature=1, seed=2)


def user(text):
    return {"role": "user", "content": text}


def read_results(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda row: (row["index"], row["sample"]))


def save_dated_talker(folder):
    """The tiny talker, with a tokenizer that adds a BOS and a chat template that prints the date."""
    tokenizer = AutoTokenizer.from_pretrained(save_talker(folder))
    tokenizer.bos_token = "<end>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<end> $A", special_tokens=[("<end>", tokenizer.eos_token_id)]
    )
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}\n" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return folder
