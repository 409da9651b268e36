import torch

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(got, want, context=""):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), context
    differs = got.contiguous().view(_BITS[got.itemsize]) != want.contiguous().view(_BITS[want.itemsize])
    if differs.any():
        first = tuple(differs.nonzero()[0].tolist())
        raise AssertionError(
            f"{context}: {int(differs.sum())} of {differs.numel()} differ, first at {first}: "
            f"{got[first].item()!r} != {want[first].item()!r}"
        )


def errors(got, exact):
    """RMS and maximum error."""
    error = got.double() - exact
    return error.square().mean().sqrt().item(), error.abs().max().item()


def assert_as_accurate(got, peer, exact):
    """The accuracy half of the contract: within 1.25x of the peer's RMS error and 2x of its maximum."""
    assert got.shape == exact.shape
    (rms, worst), (peer_rms, peer_worst) = errors(got, exact), errors(peer, exact)
    assert rms <= 1.25 * peer_rms, (rms, peer_rms)
    assert worst <= 2 * peer_worst, (worst, peer_worst)


def assert_near(got, want, tolerance):
    """Every element within `tolerance` of the largest wanted one."""
    want = torch.as_tensor(want, dtype=torch.float64, device=got.device)
    scale = want[want.isfinite()].abs().max().item() if want.isfinite().any() else 0
    torch.testing.assert_close(got.double(), want, rtol=0, atol=tolerance * scale)
