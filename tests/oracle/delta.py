import torch
import torch.nn.functional as F


def delta_rule(qkv, gate, b, a, conv, a_log, dt_bias, norm, key_heads, eps, dtype=torch.float64):
    """One sequence from an empty state, with each stage rounded to `dtype`. Returns the last state too."""

    def rounded(x):
        return x.to(dtype).double()

    def unit(x):
        heads = x.view(len(x), key_heads, -1).repeat_interleave(len(a_log) // key_heads, 1)
        return heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()

    qkv, gate, b, a, conv, a_log, dt_bias, norm = (
        x.double() for x in (qkv, gate, b, a, conv, a_log, dt_bias, norm)
    )
    windows = F.pad(qkv, (0, 0, conv.shape[1] - 1, 0)).unfold(0, conv.shape[1], 1)
    mixed, keys = rounded(F.silu((windows * conv).sum(-1))), (qkv.shape[1] - gate.shape[1]) // 2
    q, k, v = unit(mixed[:, :keys]), unit(mixed[:, keys : 2 * keys]), mixed[:, 2 * keys :]
    decays, rates = torch.exp(-a_log.exp() * F.softplus(a + dt_bias)), b.sigmoid()
    state, reads = q.new_zeros(len(a_log), len(norm), q.shape[2]), []
    for t in range(len(qkv)):
        state = state * decays[t, :, None, None]
        error = v[t].view(len(a_log), -1, 1) - state @ k[t, :, :, None]
        state = state + rates[t, :, None, None] * error * k[t, :, None, :]
        reads.append((state @ q[t, :, :, None])[..., 0] / q.shape[2] ** 0.5)
    reads = rounded(torch.stack(reads))
    normed = reads / (reads.square().mean(-1, keepdim=True) + eps).sqrt() * norm
    return rounded(normed.flatten(1) * F.silu(gate)), state
