"""Right derivatives pass, and planted errors are caught at the sizes that the manual states."""

import pytest
import torch
from torch.nn import functional

from apogee.cli.bench import gradcheck_rates
from apogee.testing import GradcheckError, gradcheck, gradgradcheck
from support.compare import BF16, F16, F32, F64, name_of
from support.machine import HAS_GPU, needs_torch

modes = pytest.mark.parametrize("fast", [False, True], ids=["dense", "fast"])


def skewed(function, error):
    """The same values, with every derivative too large by the share `error`."""

    class Skew(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 + error)

        jvp = backward

    return lambda *args: Skew.apply(function(*args))


def only(dtype, function):
    def strict(x):
        if x.dtype != dtype:
            raise TypeError(f"{x.dtype} is not supported")
        return function(x)

    return strict


def rounded_once(function):
    """Like a kernel: float32 arithmetic for 16-bit data."""
    return lambda x: function(x.float()).to(x.dtype) if x.element_size() == 2 else function(x)


def point(dtype=F64, device="cpu", shape=(2, 3)):
    return torch.randn(shape, dtype=dtype if dtype.is_complex else F64).to(device, dtype).requires_grad_()


def assert_tells_apart(function, x, error, **options):
    assert gradcheck(function, x, **options)
    with pytest.raises(GradcheckError, match="off by"):
        gradcheck(skewed(function, error), x, **options)


SMOOTH = {
    "sin": torch.sin,
    "softmax": lambda x: x.softmax(-1),
    "gram": lambda x: x @ x.t(),
    "logsumexp": lambda x: x.logsumexp((0, 1)),
    "layer_norm": lambda x: functional.layer_norm(x, (3,), eps=0.1),
}
# name: function, and what turns a normal sample into its input
HARD = {
    "offset": (lambda x: x.sin() + 1e9, lambda x: x),
    "fast_wave": (lambda x: (1e5 * x).sin(), lambda x: x),
    "log_near_zero": (torch.log, lambda x: 1e-7 * (x.abs() + 0.1)),
    "huge_inputs": (lambda x: x * x, lambda x: 1e11 * x),
    "tiny_outputs": (lambda x: 1e-9 * x.sin(), lambda x: x),
    "near_a_kink": (torch.abs, lambda x: 1e-7 * x),
    "float32_inside": (lambda x: x.float().sin().double(), lambda x: x),
    "partly_float32": (lambda x: x * x.float().sigmoid(), lambda x: x),
    "ill_conditioned": (lambda x: x[:, :2].inverse(), lambda x: 1 + 4e-6 * (torch.eye(2, 3) + 0.1 * x)),
    "edge_of_domain": (lambda x: torch.linalg.cholesky(x.flatten().diag()), lambda x: 1e-6 * (x.abs() + 0.1)),
}


@modes
@pytest.mark.parametrize("dtype, error", [(F64, 1e-6), (F32, 1e-3), (F16, 0.05), (BF16, 0.25)], ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions(name, dtype, error, fast):
    assert_tells_apart(rounded_once(SMOOTH[name]), point(dtype), error, fast_mode=fast)


@modes
@pytest.mark.parametrize("name", SMOOTH)
def test_functions_that_take_only_float32(name, fast):
    assert_tells_apart(only(F32, SMOOTH[name]), point(F32), 1e-2, fast_mode=fast)


@pytest.mark.parametrize("dtype, error", [(F16, 0.25), (BF16, 1.0)], ids=str)
def test_functions_that_take_only_16_bits(dtype, error):
    assert_tells_apart(only(dtype, rounded_once(torch.sin)), point(dtype), error)


@modes
@pytest.mark.parametrize("name", HARD)
def test_hard_functions(name, fast):
    function, place = HARD[name]
    assert_tells_apart(function, place(point().detach()).requires_grad_(), 1e-2, fast_mode=fast)


@needs_torch(1, 12)
@modes
@pytest.mark.parametrize("dtype, error", [(F64, 1e-6), (F32, 1e-3), (BF16, 0.25), (torch.cdouble, 1e-6)], ids=str)
def test_forward_mode(dtype, error, fast):
    options = dict(check_forward_ad=True, check_backward_ad=False, fast_mode=fast)
    assert_tells_apart(torch.sin, point(dtype), error, **options)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.save_for_backward(x)
        ctx.error = error
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * skewed(lambda x: 3 * x * x, ctx.error)(*ctx.saved_tensors), None


@modes
@pytest.mark.parametrize("dtype, error", [(F64, 1e-5), (F32, 1e-3), (BF16, 0.25)], ids=str)
def test_second_derivatives(dtype, error, fast):
    x = point(dtype)
    assert gradgradcheck(Cube.apply, (x, 0), fast_mode=fast, gen_non_contig_grad_outputs=True)
    assert gradcheck(Cube.apply, (x, error), fast_mode=fast)
    with pytest.raises(GradcheckError, match="d gradient of input 0.* / d input 0"):
        gradgradcheck(Cube.apply, (x, error), fast_mode=fast)


@modes
def test_a_missing_conjugate(fast):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z * z

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    z = point(torch.cdouble)
    for function in (lambda z: z * z, torch.abs, torch.conj):
        assert gradcheck(function, z, fast_mode=fast) and gradgradcheck(function, z, fast_mode=fast)
    assert gradcheck(torch.sin, z.detach().conj().requires_grad_(), fast_mode=fast)
    assert gradcheck(lambda x: (1j * x).exp(), point(), fast_mode=fast)
    with pytest.raises(GradcheckError, match=r"input 0 \[\d, \d\]\.(real|imag)"):
        gradcheck(Square.apply, z, fast_mode=fast)


@modes
@pytest.mark.parametrize("error", [float("nan"), float("inf"), -1.0])
def test_gradients_that_are_not_finite_or_zero(error, fast):
    for function in (torch.sin, lambda x: x + 1e12):
        assert not gradcheck(skewed(function, error), point(), fast_mode=fast, raise_exception=False)


@modes
@pytest.mark.parametrize("slope, passes", [(-1, True), (0, True), (0.3, True), (1, True), (9, False)])
def test_any_slope_between_the_sides_of_a_kink_passes(slope, passes, fast):
    x = torch.zeros(5, dtype=F64, requires_grad=True)
    kinked = lambda x: x.abs().detach() + slope * (x - x.detach())  # noqa: E731
    assert gradcheck(kinked, x, fast_mode=fast, raise_exception=False) is passes


@modes
@pytest.mark.parametrize("dtype", [F64, F32], ids=name_of)
def test_derivatives_of_zero(dtype, fast):
    for function in (lambda x: x.softmax(-1).sum(), lambda x: 0 * x + 1e6, torch.sign, lambda x: (x - x.mean()).sum()):
        assert gradcheck(function, point(dtype), fast_mode=fast)


@modes
def test_what_differences_cannot_decide_fails_as_inconclusive(fast):
    with pytest.raises(GradcheckError, match="inconclusive"):
        gradcheck(lambda x: x + 1e20, point(), fast_mode=fast)
    with pytest.raises(GradcheckError, match="inconclusive"):
        gradcheck(torch.sign, torch.zeros(2, dtype=F64, requires_grad=True), fast_mode=fast)


@modes
def test_a_kink_very_near_zero(fast):
    x = torch.tensor([2e-10, -2e-7], dtype=F64, requires_grad=True)
    assert_tells_apart(torch.abs, x, 1e-2, fast_mode=fast)


@modes
def test_inputs_that_are_not_finite(fast):
    for value in (float("inf"), float("nan")):
        x = torch.tensor([1, value], dtype=F64, requires_grad=True)
        assert not gradcheck(torch.sin, x, fast_mode=fast, raise_exception=False)


SATURATING = {
    "softmax": lambda x: x.softmax(0),
    "cross_entropy": lambda x: functional.cross_entropy(x[None], x.argmax()[None]),
    "tanh": torch.tanh,
}


@modes
@pytest.mark.parametrize("dtype", [F64, F32], ids=name_of)
@pytest.mark.parametrize("name", SATURATING)
def test_saturated_functions_pass(name, dtype, fast):
    for scale in (10, 30, 100, 1e3, 1e4) * 2:
        x = scale * point(dtype, shape=(4,)).detach()
        assert gradcheck(SATURATING[name], x.requires_grad_(), fast_mode=fast)


@modes
def test_a_steep_function_of_large_float32_inputs(fast):
    for _ in range(3):
        x = (30 * point(F32).detach()).requires_grad_()
        assert_tells_apart(lambda x: (1e3 * x).sin(), x, 0.05, fast_mode=fast)
        assert_tells_apart(only(F32, torch.sin), (300 * x.detach()).requires_grad_(), 0.05, fast_mode=fast)


@modes
@pytest.mark.parametrize("size", [1, 1e-9])
def test_a_mistake_in_the_float32_branch_alone(size, fast):
    def branching(x):
        return skewed(lambda x: size * x.sin(), 1e-3 * (x.dtype is F32))(x)

    assert not gradcheck(branching, point(F32), fast_mode=fast, raise_exception=False)


@pytest.mark.parametrize("dtype", [F64, F32], ids=name_of)
def test_fast_mode_makes_fewer_mistakes_of_both_kinds_than_torchs(dtype):
    family = list(gradcheck_rates.trials(dtype, [0]))
    family = [trial for number, trial in enumerate(family) if trial.is_right or number % 3 == 0]
    assert gradcheck_rates.mistakes("apogee", family, fast=True) == (0, 0)
    assert all(gradcheck_rates.mistakes("torch", family, fast=True))


def test_a_gradient_that_is_wrong_only_at_the_point():
    x = torch.tensor([1.0, 2.0], dtype=F64, requires_grad=True)
    assert not gradcheck(lambda x: torch.where(x == 2, x.detach(), x), x, raise_exception=False)


def test_cofactors_from_two_factorisations():
    def cofactors(a):
        return torch.linalg.det(a.t()) * a.inverse()

    a = torch.tensor([[1, 2, 3], [4, 5, 6], [7, 8, 9.1]], dtype=F64, requires_grad=True)
    assert_tells_apart(cofactors, a, 1e-2)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@modes
@pytest.mark.parametrize("dtype, error", [(F64, 1e-6), (F32, 1e-3), (BF16, 0.25), (torch.cdouble, 1e-6)], ids=str)
def test_on_a_gpu(dtype, error, fast):
    x = point(dtype, "cuda")
    assert_tells_apart(torch.sin, x, error, fast_mode=fast)
    assert gradgradcheck(torch.sin, x, fast_mode=fast)
