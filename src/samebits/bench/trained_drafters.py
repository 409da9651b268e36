"""What a whole round costs with a trained drafter, on random weights of the published drafters' shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from samebits import checkpoint
from samebits.bench.report import Measurement
from samebits.bench.shapes import SHAPES
from samebits.bench.speculation import MAX_TOKENS, step_times
from samebits.bench.steps import PROMPT_TOKENS
from samebits.checkpoint.drafter_config import read_drafter_config
from samebits.checkpoint.drafters import read_drafter
from samebits.checkpoint.tensors import RandomTensors
from samebits.engine.draft_policy import MODEL, DraftShape
from samebits.ops.launch import pick_device


class _FirstTokens(RandomTensors):
    """A head with only some of the vocabulary has its first tokens."""

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype) if name == "d2t" else super().take(name, shape, dtype)


def _drafters(model: dict[str, Any]) -> dict[str, tuple[dict[str, Any], int]]:
    """Each one's config, and the drafts of its round. Their layers are as wide as the model's."""
    layers = model["num_hidden_layers"]
    eagle3 = {"num_hidden_layers": 1, "draft_vocab_size": model["vocab_size"] // 4}
    block = {"block_size": 16, "mask_token_id": 0, "target_layer_ids": [layers * i // 5 for i in range(5)]}
    dflash = {"num_hidden_layers": 5, "intermediate_size": 3 * model["hidden_size"], "dflash_config": block}
    return {"EAGLE-3, 4 drafts": (model | eagle3, 4), "DFlash, a block of 16": (model | dflash, 15)}


def measure(
    suite: str, name: str, config: dict[str, Any], prompt_tokens: int, tokens: int
) -> Iterator[Measurement]:
    device = pick_device(None)
    loaded = checkpoint.random_checkpoint(config, device)
    for case, (own, drafts) in _drafters(config).items():
        drafter = read_drafter(read_drafter_config(own, loaded.spec), _FirstTokens(device), loaded, pack=True)
        (time,), plain = step_times(
            loaded, [DraftShape(drafts, source=MODEL)], prompt_tokens, tokens, drafter
        )
        case = f"{name} (random weights), {case}, {time / plain:.2f} plain steps"
        yield Measurement(suite, case, time, peers={"plain": plain})


def trained_suite(suite: str) -> Iterator[Measurement]:
    return measure(suite, "llama-3.1-8b", SHAPES["llama-3.1-8b"], PROMPT_TOKENS, MAX_TOKENS)
