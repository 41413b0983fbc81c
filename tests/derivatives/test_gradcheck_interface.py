"""The checker's arguments, side checks and reports, and what it leaves untouched."""

import inspect
import itertools
import re

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError as TorchGradcheckError

from apogee.cli.bench.gradcheck import jobs
from apogee.testing import GradcheckError, gradcheck, gradgradcheck
from support.compare import F32, F64, name_of
from support.machine import needs_torch

modes = pytest.mark.parametrize("fast", [False, True], ids=["dense", "fast"])


def leaf(*shape, dtype=F64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def identity_with(derivative, materialize=True):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(materialize)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return derivative(grad)

        jvp = backward

    return Custom.apply


def report_of(*args, **options):
    with pytest.raises(TorchGradcheckError) as caught:
        gradcheck(*args, **options)
    lines = str(caught.value).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 200
    return str(caught.value)


@pytest.mark.parametrize("ours", [gradcheck, gradgradcheck])
def test_takes_torchs_arguments(ours):
    theirs = inspect.signature(getattr(torch.autograd, ours.__name__)).parameters
    assert set(theirs) <= set(inspect.signature(ours).parameters)


@pytest.mark.parametrize("fast, shape", [(False, (5, 8)), (True, (200, 100))])
def test_the_report_names_the_entry(fast, shape):
    factor = torch.ones(shape, dtype=F64)
    factor[4, 7] = 1.5
    wrong = identity_with(lambda grad: grad * factor)
    text = report_of(lambda a, b: (a.sin(), wrong(b)), (leaf(2), leaf(*shape)), fast_mode=fast)
    assert "input 1 [4, 7]" in text and "input 0" not in text
    if not fast:
        assert "1 of 1764" in text
        assert re.search(r"d output 1 \[4, 7\] / d input 1 \[4, 7\]: analytic 1.5, numerical 1 \+- .*off by 0.5", text)


@modes
def test_the_report_stays_short_when_everything_is_wrong(fast):
    wrong = identity_with(lambda grad: 2 * grad)
    inputs = [leaf(40), *(leaf() for _ in range(30))]
    assert ("31 of 31" if fast else "at least 62 of 70") in report_of(
        lambda *xs: wrong(sum(x.sum() for x in xs)), inputs, fast_mode=fast
    )


@modes
@pytest.mark.parametrize("dtype", [F64, F32], ids=name_of)
def test_parameters_that_a_module_holds(dtype, fast):
    module, x = torch.nn.Linear(3, 2).to(dtype), leaf(2, 3, dtype=dtype)
    inputs = (x, *module.parameters())
    for forward in (lambda *_: module(x).tanh(), lambda x, *_: (x * module.weight).tanh()):
        assert gradcheck(forward, inputs, fast_mode=fast) and gradgradcheck(forward, inputs, fast_mode=fast)
    assert not gradcheck(lambda x, *_: x * module.weight.detach(), inputs, fast_mode=fast, raise_exception=False)


@modes
@pytest.mark.parametrize("ending", ["pass", "fail", "interrupt"])
def test_inputs_grads_and_the_generator_are_left_as_found(ending, fast):
    x, counter, calls = leaf(3, 2).detach().t().requires_grad_(), torch.zeros(1), itertools.count()
    inner = leaf(2, 3) * 2
    inner.retain_grad()
    x.grad = grad = torch.ones_like(x)
    before = [x.detach().clone(), inner.detach().clone(), counter.clone(), grad.clone(), torch.get_rng_state()]
    last = identity_with(lambda grad: grad * (2 if ending == "fail" else 1))

    def function(x, inner, counter):
        counter += 1
        if next(calls) == 2 and ending == "interrupt":
            raise InterruptedError
        return last(x * inner)

    try:
        result = "pass" if gradcheck(function, (x, inner, counter), fast_mode=fast, raise_exception=False) else "fail"
    except InterruptedError:
        result = "interrupt"
    assert result == ending and x.grad is grad and inner.grad is None
    assert all(map(torch.equal, before, [x, inner, counter, grad, torch.get_rng_state()]))


@modes
def test_unusual_inputs_and_outputs(fast):
    x = leaf(3)
    for function, inputs in [
        (torch.mul, (x, x)),
        (lambda pair, n: pair[0] * pair[1] ** n, ([x, leaf()], 2)),
        (lambda x, unused: (x.sin(), None, x.argmax(), x[:0], x), (x, leaf(2))),
        (lambda x, empty: torch.cat([x, empty]).exp(), (x, leaf(0))),
        (torch.sin, leaf(0)),
    ]:
        with torch.no_grad():
            assert gradcheck(function, inputs, fast_mode=fast) and gradgradcheck(function, inputs, fast_mode=fast)
    assert gradcheck(lambda w: torch.embedding(w, torch.tensor([1, 1]), sparse=True), leaf(2, 2), fast_mode=fast)
    assert gradgradcheck(torch.sin, x, torch.ones(3, dtype=F64), fast_mode=fast)
    assert not gradcheck(torch.Tensor.detach, x, fast_mode=fast, raise_exception=False)
    assert not gradgradcheck(identity_with(torch.Tensor.detach), x, fast_mode=fast, raise_exception=False)


@modes
@pytest.mark.parametrize("masked", [False, True])
def test_sparse_inputs(masked, fast):
    x, options = torch.eye(2, dtype=F64).to_sparse().requires_grad_(), dict(masked=masked, fast_mode=fast)
    assert gradcheck(lambda x: x.to_dense().sin(), x, **options)
    wrong_off_the_diagonal = identity_with(lambda grad: grad * torch.eye(2))
    assert gradcheck(lambda x: wrong_off_the_diagonal(x.to_dense()), x, raise_exception=False, **options) is masked


@modes
def test_explicit_tolerances_widen_the_allowance(fast):
    wrong, x = identity_with(lambda grad: grad * 1.001), leaf(3)
    assert not gradcheck(wrong, x, eps=1e-3, fast_mode=fast, raise_exception=False)
    assert gradcheck(wrong, x, rtol=2e-3, fast_mode=fast) and gradcheck(wrong, x, atol=0.1, fast_mode=fast)


@modes
def test_side_checks(fast):
    x, calls = leaf(3), itertools.count()
    drifting = identity_with(lambda grad: grad * (1 + 1e-13 * next(calls)))
    assert "not reentrant" in report_of(drifting, x, fast_mode=fast)
    assert gradcheck(drifting, x, nondet_tol=1e-9, fast_mode=fast)
    assert "not multiplied by grad_output" in report_of(identity_with(lambda grad: grad + 1e-14), x, fast_mode=fast)
    careless = identity_with(lambda grad: grad * 1, materialize=False)
    assert "undefined output gradients" in report_of(careless, x, fast_mode=fast)
    assert gradcheck(careless, x, check_undefined_grad=False, fast_mode=fast)
    unbatchable = identity_with(lambda grad: grad + 0 * grad.sum().item())
    assert "batched gradients" in report_of(unbatchable, x, check_batched_grad=True, fast_mode=fast)
    assert gradcheck(torch.mul, (x, leaf(3)), check_batched_grad=True, check_forward_ad=True, fast_mode=fast)


@needs_torch(1, 12)
@modes
def test_forward_mode_options(fast):
    inputs, options = (leaf(3), leaf(3)), dict(check_forward_ad=True, check_batched_forward_grad=True, fast_mode=fast)
    assert gradcheck(torch.atan2, inputs, **options)
    assert gradgradcheck(torch.atan2, inputs, check_fwd_over_rev=True, check_rev_over_rev=False, fast_mode=fast)
    assert "batched tangents" in report_of(identity_with(lambda t: t + 0 * t.sum().item()), inputs[0], **options)


def test_a_huge_jacobian_is_refused_at_once_and_fast_mode_takes_it():
    x = leaf(100_000)
    with pytest.raises(RuntimeError, match=r"74.5 GiB.*fast_mode=True") as caught:
        gradcheck(torch.relu, x, raise_exception=False)
    assert not isinstance(caught.value, GradcheckError)
    assert gradcheck(torch.relu, x, fast_mode=True)


@pytest.mark.parametrize("inputs, outputs, kind", [(100_001, 1, "inputs"), (1, 100_001, "outputs")])
def test_a_thin_jacobian_that_would_take_too_many_calls_is_refused_at_once(inputs, outputs, kind):
    calls = itertools.count()
    with pytest.raises(RuntimeError, match=f"{kind} have 100,001 entries.*limit of 100,000.*fast_mode=True"):
        gradcheck(lambda x: x.sum().repeat(outputs + 0 * next(calls)), leaf(inputs))
    assert next(calls) == 1


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
def test_bad_input(check):
    with pytest.raises(ValueError, match="at least one input"):
        check(torch.sin, torch.ones(2))
    with pytest.raises(RuntimeError, match="input 0 has a dimension with stride 0"):
        check(torch.sin, leaf(1).expand(3))
    if torch.backends.mkldnn.is_available():  # some of conda's builds lack it
        with pytest.raises(NotImplementedError, match="input 0 has layout"):
            check(torch.Tensor.to_dense, torch.eye(2).to_mkldnn().requires_grad_())
    for name in ("eps", "atol", "rtol", "nondet_tol"):
        with pytest.raises(ValueError, match=name):
            check(torch.sin, leaf(2), **{name: -1})
    with pytest.raises(AssertionError, match="must be True"):
        check(torch.sin, leaf(2), **{"check_backward_ad" if check is gradcheck else "check_rev_over_rev": False})
    with pytest.raises(ZeroDivisionError):
        check(lambda x: 1 / 0, leaf(2), raise_exception=False)


def test_the_benchmarks_time_checks_that_pass():
    assert all(job.contenders["apogee"]()() for job in jobs(torch.device("cpu")))
