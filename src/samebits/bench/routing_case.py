"""Random logits for timing one recipe of `route`."""

import torch

from samebits.ops.experts.routing import Recipe, run


class RoutingCase:
    """Logits are warm in L2, as they are behind a router. A recipe with groups has a bias."""

    copies, calls = 1, 256

    def __init__(self, tokens: int, experts: int, k: int, dtype: torch.dtype, recipe: Recipe) -> None:
        self.k, self.recipe = k, recipe
        self.logits = torch.randn(tokens, experts, device="cuda", dtype=dtype)
        self.bias = torch.randn(experts, device="cuda") / 10 if recipe.groups > 1 else None
        self.bytes = self.logits.nbytes
        self.out = torch.empty(tokens, k, device="cuda")
        self.ids = torch.empty_like(self.out, dtype=torch.int32)

    def call(self, index: int, warps: int = 0) -> torch.Tensor:
        return run(self.logits, self.bias, self.k, self.recipe, "safe", warps)[0]

    def eager(self, index: int) -> torch.Tensor:
        """Renormalised softmax, or with groups DeepSeek-V3's recipe, in torch."""
        if self.bias is None:
            weights = self.logits.softmax(1, torch.float32).topk(self.k).values
            return weights / weights.sum(1, keepdim=True)
        r, scores = self.recipe, self.logits.sigmoid()
        merit = (scores + self.bias).unflatten(1, (r.groups, -1))
        dropped = merit.topk(2).values.sum(2).topk(r.groups - r.keep_groups, largest=False).indices
        merit.scatter_(1, dropped[..., None].expand(-1, -1, merit.shape[2]), -torch.inf)
        weights = scores.gather(1, merit.flatten(1).topk(self.k).indices)
        return weights * (r.scale / weights.sum(1, keepdim=True))

    def flashinfer(self, index: int) -> torch.Tensor:
        from flashinfer.fused_moe import fused_topk_deepseek

        r = self.recipe
        fused_topk_deepseek(
            self.logits, self.bias, r.groups, r.keep_groups, self.k, r.scale, self.out, self.ids
        )
        return self.out

    def expected(self) -> torch.Tensor:
        return self.eager(0)
