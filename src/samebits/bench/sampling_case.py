"""Random logits for timing one recipe of `sample`."""

from typing import NamedTuple

import torch

from samebits.ops.sample import sample

VOCABULARY = 151_936
# In peaked logits the token of rank r has a probability in proportion to r ** -ZIPF: 38% for the best.
ZIPF = 1.5
# For float32 sums over the vocabulary.
SLACK = 1e-3


class Recipe(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


class SamplingCase:
    """Logits are float32 and warm in L2, as they are behind the head. Flat ones are standard normal."""

    def __init__(self, rows: int, peaked: bool, recipe: Recipe, device: str = "cuda") -> None:
        self.recipe = recipe
        self.logits = torch.randn(rows, VOCABULARY, device=device)
        if peaked:
            self.logits = -ZIPF * self.logits.argsort(1).float().log1p()
        # As tensors, which the engine passes too, settings take no launch to fill.
        settings = {**recipe._asdict(), "seed": 0, "position": 0} if recipe.temperature else {}
        self.settings = {name: torch.full([rows], value, device=device) for name, value in settings.items()}
        if settings:
            self.settings["seed"] += torch.arange(rows, device=device)

    def call(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return sample(self.logits, **self.settings)  # type: ignore[arg-type]

    def eager(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """In torch, which sorts no more than it must and never waits for the device."""
        tokens = self._draw() if self.recipe.temperature else self.logits.argmax(1, keepdim=True)
        return tokens[:, 0], self.logits.log_softmax(1).gather(1, tokens)[:, 0]

    def _draw(self) -> torch.Tensor:
        (temperature, top_k, top_p), kept, ids = self.recipe, self.logits, None
        if top_k:
            kept, ids = kept.topk(top_k)
        elif top_p < 1:
            kept, ids = kept.sort(descending=True)
        shares = (kept / temperature).softmax(1)
        if top_p < 1:
            shares = shares.masked_fill(shares.cumsum(1) - shares >= top_p, 0)
        drawn = (shares / torch.empty_like(shares).exponential_()).argmax(1, keepdim=True)
        return drawn if ids is None else ids.gather(1, drawn)

    def check(self, name: str, tokens: torch.Tensor, logprobs: torch.Tensor) -> None:
        """Against float64: the filters allow each token, and it has that log-probability."""
        temperature, top_k, top_p = self.recipe
        logits, tokens = self.logits.double(), tokens.long()[:, None]
        chosen = logits.gather(1, tokens)
        least = logits.topk(top_k).values[:, -1:] if top_k else -torch.inf
        if temperature:
            shares = (logits / temperature).masked_fill(logits < least, -torch.inf).softmax(1)
            allowed = (chosen >= least) & ((shares * (logits > chosen)).sum(1, keepdim=True) < top_p + SLACK)
        else:
            allowed = chosen == logits.amax(1, keepdim=True)
        if not allowed.all():
            raise RuntimeError(f"{name} is wrong: it chose a token that the filters leave out")
        error = (logprobs - (chosen[:, 0] - logits.logsumexp(1))).abs().max()
        if not error < SLACK:
            raise RuntimeError(f"{name} is wrong: a log-probability is off by {error:.3g}")
