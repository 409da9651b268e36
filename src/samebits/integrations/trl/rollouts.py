"""The engine's side: each process samples from its own `LLM`, which follows the policy's weights.

TRL's `rollout_func` would skip its chat templates and its loop over tool calls. So the `LLM` takes the place
of the step below those, which continues token ids, and `rollout_func` is left to the user.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import trl

from samebits.checkpoint import Checkpoint, from_model
from samebits.checkpoint.live_tensors import pretrained_in
from samebits.engine.request import NOT_FINITE
from samebits.integrations.transformers.refusals import half_type
from samebits.llm import LLM
from samebits.models.cache import PAGE_SIZE, page_bytes
from samebits.sampling_params import FIELDS, SamplingParams
from samebits.settings import check_flag

DIFFERENCE = "sampling/sampling_logp_difference"
# By default the cache holds a whole batch with prompts of the usual length, within this share of a GPU's
# memory. It always holds one sequence with the longest prompt.
USUAL_PROMPT, LONGEST_PROMPT, CACHE_SHARE = 512, 8192, 0.2
MAX_BATCH = 256
# transformers' names for fields of `SamplingParams`, and the fields that the trainer must set itself.
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_RESERVED = ("n", "seed", "temperature", "tempered")


class RolloutTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer` with rollouts from an `LLM`, unless `use_vllm` is set.

    `llm_options` are keywords of `LLM`. With `release_memory`, the engine frees its weights and its cache
    after each round of rollouts. `llm` is made at the first round.
    """

    model: Any
    args: Any

    def __init__(
        self,
        *args: Any,
        llm_options: Mapping[str, Any] | None = None,
        release_memory: bool = False,
        **kwargs: Any,
    ) -> None:
        self._llm_options = dict(llm_options or {})
        self._release_memory = check_flag("release_memory", release_memory)
        super().__init__(*args, **kwargs)
        self.llm: LLM | None = None
        self._llm_is_current = False
        if not self.use_vllm:
            self._sampling = self._sampling_params()
            # This refuses float32 weights without mixed precision now, and not at the first step.
            self._half_type()

    def _half_type(self) -> torch.dtype:
        dtype = pretrained_in(self.model).get_input_embeddings().weight.dtype
        with self.accelerator.autocast():
            return half_type(torch.empty(0, dtype=dtype, device=self.accelerator.device))

    def _sampling_params(self) -> SamplingParams:
        given = {_RENAMED.get(name, name): x for name, x in (self.args.generation_kwargs or {}).items()}
        for name in given:
            if name not in FIELDS or name in _RESERVED:
                raise ValueError(
                    f"generation_kwargs has {name!r}; it takes the fields of samebits.SamplingParams, "
                    f"except {', '.join(_RESERVED)}"
                )
        context = self.model.config.get_text_config().max_position_embeddings
        usual: dict[str, Any] = {
            "max_tokens": self.max_completion_length or context,
            "top_k": self.top_k or 0,
            "top_p": self.top_p,
            "min_p": self.min_p or 0.0,
            "repetition_penalty": self.repetition_penalty,
            # TRL decides which tokens end a completion.
            "ignore_eos": True,
            "stop_token_ids": [token for token in self.eos_token_ids if token is not None],
        }
        return SamplingParams(temperature=self.temperature, tempered=True, **usual | given)

    def _new_llm(self) -> LLM:
        pack = self._llm_options.get("pack", True)
        device, dtype = self.accelerator.device, self._half_type()
        model = from_model(self.model, device, dtype, pack=pack, tokenizer=self._tokenizer)
        rows = self.args.per_device_train_batch_size * self.args.steps_per_generation
        max_batch = self._llm_options.get("max_batch", min(rows, MAX_BATCH))
        usual = {"max_batch": max_batch, "cache_tokens": self._cache_tokens(model, max_batch)}
        return LLM(model, **usual | self._llm_options)

    def _cache_tokens(self, model: Checkpoint, max_batch: int) -> int:
        """`LLM`'s own default would take the memory that the optimizer and the activations will need."""
        embedding, new = model.weights.embedding, self._sampling.max_tokens
        tokens = max_batch * min(USUAL_PROMPT + new, model.spec.context)
        if embedding.is_cuda:
            room = CACHE_SHARE * torch.cuda.get_device_properties(embedding.device).total_memory
            tokens = min(tokens, int(room) // page_bytes(model.spec, embedding.dtype) * PAGE_SIZE)
        return max(tokens, min(LONGEST_PROMPT + new, model.spec.context))

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._llm_is_current = False
        return super().evaluation_loop(*args, **kwargs)

    def _generate(self, prompts: list[Any]) -> Any:
        """Every process comes here together, as gathering a sharded model's weights needs."""
        if self.use_vllm:
            return super()._generate(prompts)
        if self.llm is None:
            self.llm = self._new_llm()
        elif self.model.training or not self._llm_is_current:
            self.llm.update_weights(self.model)
        self._llm_is_current = not self._release_memory
        rollouts = super()._generate(prompts)
        if self._release_memory:
            self.llm.release_weights()
        return rollouts

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        if self.llm is None:
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        if images is not None:
            raise ValueError("the prompts have images; samebits.LLM takes only text")
        # A prompt comes once for each of its completions, so each row needs a seed of its own. TRL seeds
        # torch's generator differently in each process, and restores it with a checkpoint.
        seeds = torch.randint(1 << 53, (len(prompt_ids),), device="cpu").tolist()
        done = self.llm.generate(prompt_ids, [dataclasses.replace(self._sampling, seed=s) for s in seeds])
        if any(completion.finish_reason == "error" for completion in done):
            raise FloatingPointError(f"a rollout failed at step {self.state.global_step}: {NOT_FINITE}")
        return [x.token_ids for x in done], [x.logprobs for x in done], None

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        found = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        self._latest_logprobs = found[0].detach()
        return found

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """Also log how far the trainer is from the rollouts, under the names that TRL has for vLLM's."""
        loss = super()._compute_loss(model, inputs)
        if not self.use_vllm and "sampling_per_token_logps" in inputs:
            counted = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
            # If the weights have moved since the rollouts, TRL scored them before that.
            logprobs = inputs.get("old_per_token_logps", self._latest_logprobs)
            gaps = torch.where(counted, logprobs - inputs["sampling_per_token_logps"], 0).abs()
            own = torch.stack([gaps.max(), gaps.sum(), counted.sum()])
            largest, total, tokens = self.accelerator.gather(own[None]).unbind(1)
            metrics = self._metrics["train" if self.model.training else "eval"]
            metrics[f"{DIFFERENCE}/max"].append(largest.max().item())
            metrics[f"{DIFFERENCE}/mean"].append((total.sum() / tokens.sum().clamp(min=1)).item())
        return loss
