"""Log-probabilities with the bits of `samebits.logprobs`, in place of vLLM's log-softmax."""

import torch

from samebits.ops.sample import sample


def token_logprobs(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """The float32 log-probabilities of token_ids [R, K] under logits [R, V], in one pass for any K.

    The op computes (logit - top) - log(sum). The likeliest token's is therefore exactly -log(sum), and adding
    that to another token's (logit - top) rounds as the op does.
    """
    best, best_logprob = sample(logits)
    # vLLM's own kernel takes any id in a place whose result is unused, where `gather` would stop the GPU.
    columns = torch.cat([best[:, None], token_ids], 1).long().clamp_(0, logits.shape[1] - 1)
    chosen = logits.gather(1, columns).float()
    return chosen[:, 1:] - chosen[:, :1] + best_logprob[:, None]


def replace_log_softmax() -> None:
    """Sampled, drafted, top and prompt tokens all go through one function of vLLM's, which two files hold."""
    from vllm.v1.worker.gpu.sample import logprob, prompt_logprob

    logprob.compute_token_logprobs = prompt_logprob.compute_token_logprobs = token_logprobs
