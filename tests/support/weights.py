"""Random weights in each format, with their real values worked out apart from the library."""

import torch

import samebits as sb
from samebits import formats

FP8 = torch.float8_e4m3fn
FORMATS = ["plain", "fp8-tensor", "fp8-row", "fp8-block", "mxfp4", "nvfp4", "int4", "packed"]
TILED = FORMATS[-4:]
FP16_FORMATS = FORMATS[:-1]
TYPED_FORMATS = [(form, torch.bfloat16) for form in FORMATS] + [
    (form, torch.float16) for form in FP16_FORMATS
]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def random_weight(form, n, k, device, dtype=torch.bfloat16, block=(128, 128)):
    """A weight as `linear` takes it, and the same in float64."""
    if form == "plain":
        weight = (torch.randn(n, k, device=device) / k**0.5).to(dtype)
        return weight, weight.double()
    if form == "packed":
        weight, real = random_weight("plain", n, k, device)
        return sb.pack(weight), real
    if form == "int4":
        group = 32 << n % 3
        codes, zeros = (
            torch.randint(16, (n, c), dtype=torch.uint8, device=device) for c in (k, -(-k // group))
        )
        scales = ((torch.rand(zeros.shape, device=device) + 0.5) / (6 * k**0.5)).to(dtype)
        each_zero, each_scale = (x.double().repeat_interleave(group, 1)[:, :k] for x in (zeros, scales))
        return sb.Int4Weight(codes, scales, zeros, group), ((codes - each_zero) * each_scale).to(
            dtype
        ).double()
    if form == "nvfp4":
        blocks = torch.randint(256, (n, k // 16, 8), dtype=torch.uint8, device=device)
        scales = torch.randint(0x7F, (n, k // 16), dtype=torch.uint8, device=device).view(FP8)
        scale = (torch.rand(n, 1, device=device) + 0.5) / (300 * k**0.5)
        values = E2M1.to(device)[torch.stack([blocks % 16, blocks // 16], -1).long()].flatten(2)
        return sb.Nvfp4Weight(blocks, scales, scale), (values * scales[..., None].double()).flatten(1) * scale
    if form == "mxfp4":
        blocks = torch.randint(256, (n, k // 32, 16), dtype=torch.uint8, device=device)
        scales = torch.randint(118, 123, (n, k // 32), dtype=torch.uint8, device=device)
        values = E2M1.to(device)[torch.stack([blocks % 16, blocks // 16], -1).long()].flatten(2)
        return sb.Mxfp4Weight(blocks, scales), (values * 2 ** (scales[..., None].double() - 127)).flatten(1)
    data = (torch.randn(n, k, device=device) * 64).to(FP8)
    shape = {"fp8-tensor": (), "fp8-row": (n, 1), "fp8-block": (-(-n // block[0]), -(-k // block[1]))}[form]
    scale = (torch.rand(shape, device=device) + 0.5) / (64 * k**0.5)
    if form != "fp8-block":
        return sb.Fp8Weight(data, scale), data.double() * scale.double()
    each = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:n, :k]
    return sb.Fp8Weight(data, scale, block), data.double() * each.double()


def random_experts(form, count, n, k, device, dtype=torch.bfloat16, block=(128, 128)):
    """Weights as `experts` takes them, and the same in float64."""
    each, real = zip(*(random_weight(form, n, k, device, dtype, block) for _ in range(count)), strict=True)

    def stacked(field):
        return torch.stack([getattr(weight, field) for weight in each])

    if form == "plain":
        weights = torch.stack(each)
    elif form == "packed":
        weights = sb.pack(torch.stack(real).bfloat16())
    elif form in TILED:
        weights = formats.stack(iter(each), count)
    else:
        scale = stacked("scale")
        weights = sb.Fp8Weight(
            stacked("data"), scale.view(count, 1, 1) if scale.dim() == 1 else scale, each[0].block
        )
    return weights, torch.stack(real)


def wild(n, k, device):
    """Ordinary rows, with some outliers, zeros of both signs, subnormals, and rows of other sizes."""
    weight = torch.randn(n, k, device=device) * 10.0 ** torch.randint(-3, 2, (n, 1), device=device)
    odd = torch.tensor([0.0, -0.0, 300.0, 1e-39, -1e-12], device=device)
    weight.view(-1)[torch.randint(n * k, (n * k // 200 + 1,))] = odd[torch.arange(n * k // 200 + 1) % 5]
    return weight.bfloat16()


def any_bits(shape, device):
    """BF16 that goes through every pattern of bits, given enough elements."""
    patterns = torch.arange(torch.Size(shape).numel(), device=device) * 40503 % 65536
    return patterns.short().view(torch.bfloat16).view(shape)


def dequantized(stored, scale):
    """What `sb.quantize` returned, in float64."""
    scale = torch.as_tensor(scale, device=stored.device).double()
    if scale.dim() and scale.shape[-1] > 1:
        scale = scale.repeat_interleave(128, -1)[..., : stored.shape[-1]]
    return stored.double() * scale


def transposed_storage(weight):
    """The same weight, stored [K, N]."""
    if isinstance(weight, sb.Fp8Weight):
        return sb.Fp8Weight(weight.data.mT.contiguous().mT, weight.scale, weight.block)
    return weight.mT.contiguous().mT


def random_norm(k, device, dtype=torch.bfloat16):
    return sb.Norm((torch.rand(k, device=device) + 0.5).to(dtype), 1e-5)
