"""amp_C's norms, and its loss-scale update."""

import math

import pytest
import torch

import amp_C
from support.amp_c_cases import make_flag
from support.compare import BF16, F16, F32, F64, FLOATS, assert_same, exact, name_of, snapshot

SIZES = [0, 1, 100, 8192, 0, 20000, 0]


def assert_norms(result, tensors, dtype=F32):
    total, each = result
    want = torch.stack([exact(tensor).square().sum().sqrt() for tensor in tensors])  # sum adds in a tree; norm does not
    assert (total.dtype, total.shape, each.dtype) == (dtype, (1,), dtype)
    torch.testing.assert_close(exact(each), want, rtol=4 * torch.finfo(dtype).eps, atol=0)
    torch.testing.assert_close(exact(total)[0], want.norm(), rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_every_norm_function(device, dtype):
    xs, flag = [torch.randn(size).to(device, dtype) for size in SIZES], make_flag(device)
    before, wide = snapshot(xs), F64 if dtype is F64 else F32
    assert_norms(amp_C.multi_tensor_l2norm(333, flag, [xs], True), xs, wide)
    assert_norms(amp_C.multi_tensor_l2norm_mp(333, flag, [xs], True), xs, wide)
    assert_norms(amp_C.multi_tensor_l2norm_scale(333, flag, [xs, snapshot(xs)], 3.0, True), xs, wide)
    quarter = torch.tensor([0.25], device=device)
    assert_norms(amp_C.multi_tensor_unscale_l2norm(333, flag, [xs], quarter, True), [exact(x) / 4 for x in xs], wide)
    assert_same(xs, before)
    assert flag.item() == 0


def test_mixed_dtypes_keep_their_order(device):
    xs = [torch.tensor([value], dtype=dtype, device=device) for value, dtype in [(3, BF16), (4, F32), (12, BF16)]]
    total, each = amp_C.multi_tensor_l2norm(333, make_flag(device), [xs], True)
    assert (total.tolist(), each.tolist()) == ([13.0], [3.0, 4.0, 12.0])


@pytest.mark.parametrize("optional", [(), (None,), (False,)])
def test_per_tensor_is_optional(device, optional):
    flag = torch.zeros(1, 1, dtype=torch.int32, device=device)
    total, each = amp_C.multi_tensor_l2norm(333, flag, [[torch.ones(9, device=device)]], *optional)
    assert (total.tolist(), each.shape) == ([3.0], (0,))


def test_no_tensors(device):
    total, each = amp_C.multi_tensor_l2norm(333, make_flag(device), [[]], True)
    assert (total.tolist(), each.shape, total.device) == ([0.0], (0,), device)


@pytest.mark.parametrize("values", [[math.inf], [math.nan], [1e30]], ids=str)
def test_a_non_finite_norm_sets_the_flag(device, values):
    flag = make_flag(device)
    total, _ = amp_C.multi_tensor_l2norm(333, flag, [[torch.tensor([value], device=device) for value in values]])
    assert flag.item() == 1
    assert not math.isfinite(total.item())


def test_squares_that_only_overflow_together_give_their_norm(device):
    flag = make_flag(device)
    total, _ = amp_C.multi_tensor_l2norm(333, flag, [[torch.tensor([1.5e19], device=device) for _ in range(2)]])
    assert (total.item(), flag.item()) == (pytest.approx(1.5e19 * 2**0.5, rel=1e-6), 0)


def test_unscaling_comes_before_squaring(device):
    xs, flag = [torch.tensor([2.0**100], device=device)], make_flag(device)
    total, _ = amp_C.multi_tensor_unscale_l2norm(333, flag, [xs], torch.tensor([2.0**-99], device=device))
    assert (total.item(), flag.item()) == (2.0, 0)


def test_a_long_sum_is_accurate_and_repeats_exactly(device):
    xs = [torch.rand(50_000_000 if device.type == "cuda" else 1_000_000, device=device).to(F16)]
    first = amp_C.multi_tensor_l2norm(333, make_flag(device), [xs], True)
    assert_norms(first, xs)
    assert_same(amp_C.multi_tensor_l2norm(333, make_flag(device), [xs], True), first)


def run_hysteresis(device, scale, overflows, interval=2, hysteresis=2):
    state = [torch.tensor([scale], device=device), make_flag(device), make_flag(device, hysteresis)]
    history = []
    for overflow in overflows:
        found = torch.tensor([float(overflow)], device=device)
        assert amp_C.update_scale_hysteresis(*state, found, 2.0, 0.5, interval, hysteresis) is state[0]
        history.append(tuple(tensor.item() for tensor in state))
    return history


def test_hysteresis_waits_before_it_backs_off(device):
    assert run_hysteresis(device, 8.0, [0, 0, 0, 1, 1, 1, 0, 1]) == [
        (8, 1, 2), (16, 0, 2), (16, 1, 2), (16, 0, 1), (8, 0, 0), (4, 0, -1), (4, 1, 2), (4, 0, 1),
    ]  # fmt: skip


def test_the_scale_never_becomes_infinite_or_subnormal(device):
    assert run_hysteresis(device, 2.0**127, [0], interval=1) == [(2.0**127, 0, 2)]
    assert [scale for scale, _, _ in run_hysteresis(device, 2.0**-125, [1, 1], hysteresis=1)] == [2.0**-126, 0]
