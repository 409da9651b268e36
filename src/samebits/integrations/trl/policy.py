"""The trainer's side: the policy and the reference model are patched, and score tokens as the engine does."""

from typing import Any

import torch
import trl

from samebits.checkpoint.live_tensors import pretrained_in
from samebits.integrations.transformers import patch, refusals
from samebits.integrations.transformers.logprobs import score_tokens

# The options of `GRPOConfig` that replace a part of the forward pass, and why each can be left off.
_REPLACED = {
    "cast_lm_head_to_fp32": "a patched model's logits are float32 already",
    "use_liger_kernel": "a patched model runs fused kernels of its own",
}


class PatchedTrainer(trl.GRPOTrainer):
    model: Any
    args: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option, reason in _REPLACED.items():
            if getattr(self.args, option):
                raise ValueError(f"{option} is set; leave it off, since {reason}")
        if self.is_deepspeed_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2):
            raise ValueError("DeepSpeed and FSDP1 are not implemented; use DDP or FSDP2")
        for name, module in self.model.named_modules():
            if self.args.disable_dropout:
                # TRL's own switch leaves these two on.
                vars(module).update(
                    {option: 0.0 for option in refusals.NOISE_OPTIONS if option in vars(module)}
                )
            refusals.check_no_dropout(name, module)
        for model in (self.model, self.ref_model):
            if model is not None:
                # This drops TRL's fused head, which would not call `lm_head`.
                vars(pretrained_in(model)).pop("forward", None)
                patch(model)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: Any = None,
        sampling_mask: torch.Tensor | None = None,
    ) -> tuple[Any, Any, Any]:
        if images is not None:
            raise ValueError("the batch has images; a patched model takes only text")
        if sampling_mask is not None:
            raise ValueError(
                "vLLM normalises log-probabilities over the tokens that top_k, top_p, min_p or a grammar "
                "leave, which is not implemented; turn those off, or set use_vllm=False"
            )
        options: dict[str, Any] = {"last": logits_to_keep, "entropy": compute_entropy}
        if compute_aux_loss:
            options["output_router_logits"] = True
        size = batch_size or len(input_ids)
        with self.accelerator.autocast():
            parts = [
                score_tokens(model, ids, mask, None, self.temperature, **options)
                for ids, mask in zip(input_ids.split(size), attention_mask.split(size), strict=True)
            ]
        logprobs, aux_loss = torch.cat([part.logprobs for part in parts]), None
        if compute_aux_loss:
            # A model that records no router logits gives no loss for them.
            losses = [part.output.get("aux_loss") for part in parts]
            aux_loss = sum(filter(torch.is_tensor, losses), logprobs.new_zeros(())) / len(parts)
        return logprobs, torch.cat([part.entropies for part in parts]) if compute_entropy else None, aux_loss
