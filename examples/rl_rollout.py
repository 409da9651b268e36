"""One step of on-policy RL: roll out, rescore, train, and hand the new weights to the engine.

python examples/rl_rollout.py [Hub id or folder]
"""

import sys

import torch
from transformers import AutoModelForCausalLM

import samebits as sb

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = sb.LLM(name, max_batch=4, cache_tokens=1024)
policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)


def rescore(rollouts: list[sb.Completion]) -> list[list[float]]:
    scores = llm.score([r.prompt_token_ids + r.token_ids for r in rollouts])
    return [score[-len(r.token_ids) :] for score, r in zip(scores, rollouts, strict=True)]


def objective(logprobs: list[list[float]], advantages: torch.Tensor) -> float:
    return float(torch.tensor([sum(row) for row in logprobs]) @ advantages)


params = sb.SamplingParams(n=4, max_tokens=8, temperature=1.0, seed=0, ignore_eos=True)
rollouts = llm.generate(["Once upon a time"], params)
before = rescore(rollouts)
# Rescoring gives the sampler's own bits, so an importance ratio between the two is exactly 1.
assert before == [r.logprobs for r in rollouts]

rewards = torch.tensor([float(len(r.text)) for r in rollouts])  # a toy reward: longer text wins
advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

llm.release_cache()  # the trainer may use this memory
tokens = torch.tensor([r.prompt_token_ids + r.token_ids for r in rollouts])
logprobs = policy(tokens[:, :-1]).logits.log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]
(-advantages @ logprobs[:, -params.max_tokens :].mean(1) / len(rollouts)).backward()
optimizer.step()
llm.update_weights(policy.named_parameters())
llm.retake_cache()

gain = objective(rescore(rollouts), advantages) - objective(before, advantages)
assert gain > 0
print(f"The update raised the advantage-weighted log-probability by {gain:.3f}")
