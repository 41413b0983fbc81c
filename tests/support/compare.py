"""Comparing results with float64 references."""

import torch

F16, BF16, F32, F64 = FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def name_of(value):
    return str(value).replace("torch.", "")


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def assert_rounded(got, want, arithmetic=None, operations=16):
    """`got` is `want` but for one rounding to its dtype, and `operations` roundings of its largest term."""
    assert got.shape == want.shape
    if want.numel() == 0:
        return
    info = torch.finfo(got.dtype)
    arithmetic = torch.finfo(arithmetic or (F64 if got.dtype is F64 else F32))
    slack = operations * arithmetic.eps * max(float(want.abs().max()), 1.0 if want.numel() < 64 else 0.0)
    allowed = info.eps / 2 * want.abs().clamp(min=info.tiny) + slack
    error = (exact(got) - want).abs()
    assert bool((error <= allowed).all()), f"off by {float((error / allowed).max()):.3g} times the allowance"


def assert_same(got, want):
    """Equal bit for bit, through any nesting of containers. NaN equals NaN."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key])
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want)
        for mine, theirs in zip(got, want):
            assert_same(mine, theirs)
    elif torch.is_tensor(want):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        mine, theirs = exact(got), exact(want)
        assert bool(((mine == theirs) | (mine.isnan() & theirs.isnan())).all()), (got, want)
    else:
        assert got == want


def snapshot(value):
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [snapshot(item) for item in value]
    return value.detach().clone() if torch.is_tensor(value) else value
