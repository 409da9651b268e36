"""One step of RL: roll out with the engine, train with transformers, and hand the new weights back.

The engine gives a token the same log-probability when it samples it and when it scores it later. The trainer
runs other kernels, so its log-probabilities differ by rounding, and the importance ratio between the two is
near 1 but not exactly 1. This script prints that ratio, and weighs the loss by it.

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

params = sb.SamplingParams(n=4, max_tokens=8, temperature=1.0, seed=0, ignore_eos=True)
rollouts = llm.generate(["Once upon a time"], params)
sequences = [r.prompt_token_ids + r.token_ids for r in rollouts]
sampled = torch.tensor([r.logprobs for r in rollouts])


def engine_logprobs() -> torch.Tensor:
    return torch.tensor([scores[-params.max_tokens :] for scores in llm.score(sequences)])


assert torch.equal(engine_logprobs(), sampled)
print("Engine against engine: scoring gives every token the bits that it was sampled with")

rewards = torch.tensor([float(len(r.text)) for r in rollouts])  # a toy reward: longer text wins
advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

llm.release_cache()  # the trainer may use this memory
tokens = torch.tensor(sequences)
logprobs = policy(tokens[:, :-1]).logits.log_softmax(2).gather(2, tokens[:, 1:, None])
logprobs = logprobs[:, -params.max_tokens :, 0]
ratios = (logprobs - sampled).exp()
by_sequence = ratios.detach().prod(1)
print(
    f"Trainer against engine: {int((logprobs == sampled).sum())} of {sampled.numel()} tokens have the same "
    f"bits, and the sequences' importance ratios run from {by_sequence.min():.3f} to {by_sequence.max():.3f}"
)

(-advantages @ ratios.mean(1) / len(rollouts)).backward()
optimizer.step()
llm.update_weights(policy.named_parameters())
llm.retake_cache()

gain = float((engine_logprobs() - sampled).sum(1) @ advantages)
assert gain > 0
print(f"The update raised the advantage-weighted log-probability by {gain:.3f}")
