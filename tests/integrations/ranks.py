"""One of two processes that train together on the CPU. `test_distributed.py` starts them, and they assert."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import samebits as sb
from samebits.integrations.transformers import patch, token_logprobs
from tests.support.grpo import assert_trains_exactly, new_trainer
from tests.support.training import trainable, with_lora

PARAMS = sb.SamplingParams(n=2, max_tokens=4, temperature=0.8, tempered=True, seed=0)


def sharded(model, **policy):
    options = {"mp_policy": MixedPrecisionPolicy(**policy)}
    for layer in (module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def scores(model, rollouts):
    tokens = torch.tensor([x.prompt_token_ids + x.token_ids for x in rollouts])
    with torch.autocast("cpu", torch.bfloat16):
        return token_logprobs(model, tokens, temperature=0.8)[:, -PARAMS.max_tokens :]


def check_steps(model, wrap):
    """Each rank has its own prompt. An unwrapped twin, trained on both, gives the gradients to expect."""
    twin, wrapped = patch(copy.deepcopy(model)), wrap(model)
    llm = sb.LLM(wrapped, max_batch=2, cache_tokens=64, speculate=False)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.05)
    history = []
    for step in range(2):
        every = [llm.generate([[5 + rank] * (3 + rank)], PARAMS) for rank in range(2)]
        history.append([x.logprobs for x in every[dist.get_rank()]])
        got = scores(wrapped, every[dist.get_rank()])
        assert got.dtype == torch.float32 and got.tolist() == history[-1]
        got.sum().backward()
        if step == 0:
            sum(scores(twin, rollouts).sum() / 2 for rollouts in every).backward()
            for ours, theirs in zip(wrapped.parameters(), twin.parameters(), strict=True):
                if theirs.requires_grad:
                    whole = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
                    assert (whole - theirs.grad).norm() <= 0.02 * theirs.grad.norm()
        optimizer.step()
        optimizer.zero_grad()
        llm.update_weights(wrapped)
    assert history[0] != history[1]


def check_wrappers():
    halves = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32, "output_dtype": torch.bfloat16}
    check_steps(trainable("qwen3", torch.float32), lambda model: DistributedDataParallel(patch(model)))
    check_steps(trainable("llama"), lambda model: sharded(patch(model)))
    check_steps(trainable("gpt_oss", torch.float32), lambda model: patch(sharded(model, **halves)))
    granite = trainable("granitemoe", torch.float32)
    granite.gradient_checkpointing_enable()
    check_steps(granite, lambda model: sharded(patch(model), **halves))
    check_steps(with_lora(trainable("mixtral", torch.float32)), lambda model: sharded(patch(model), **halves))


def check_grpo(folder):
    from accelerate import DistributedType, FullyShardedDataParallelPlugin

    for options in ({"beta": 0.1}, {"lora": True}):
        trainer = new_trainer(folder / "model", folder / "out", "cpu", **options)
        # accelerate offers FSDP only on GPUs, though its code for it runs on the CPU too.
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        plugin.set_mixed_precision("bf16")
        state = trainer.accelerator.state
        state.distributed_type, state.fsdp_plugin, trainer.is_fsdp_enabled = (
            DistributedType.FSDP,
            plugin,
            True,
        )
        assert_trains_exactly(trainer)
        assert all(hasattr(x, "full_tensor") for x in trainer.model.parameters())
        state.distributed_type = DistributedType.MULTI_CPU


if __name__ == "__main__":
    check, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), rank=rank, world_size=2)
    check_wrappers() if check == "wrappers" else check_grpo(folder)
    dist.barrier()
    dist.destroy_process_group()
