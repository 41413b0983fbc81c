"""The dense layers and the MLP, which share one implementation."""

import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian

import fused_dense_cuda
import mlp_cuda
from apex import amp
from apex.fused_dense import (
    DenseNoBiasFunc,
    FusedDense,
    FusedDenseFunc,
    FusedDenseGeluDense,
    FusedDenseGeluDenseFunc,
    fused_dense,
)
from apex.mlp import MLP, MlpFunction, mlp_function
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of, snapshot
from support.machine import HAS_TORCHSCRIPT, needs_torch


def gelu(x):
    return x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


def same(x):
    return x


# name: (a module with 8 inputs, its activations)
MODELS = {
    "relu": (lambda: MLP([8, 16, 16]), [torch.relu] * 2),
    "sigmoid": (lambda: MLP([8, 16, 16], activation="sigmoid"), [torch.sigmoid] * 2),
    "none": (lambda: MLP([8, 5, 1], activation="none"), [same] * 2),
    "relu_no_bias": (lambda: MLP([8, 5, 3], bias=False), [torch.relu] * 2),
    "dense": (lambda: FusedDense(8, 5), [same]),
    "dense_no_bias": (lambda: FusedDense(8, 5, bias=False), [same]),
    "gelu": (lambda: FusedDenseGeluDense(8, 16, 3), [gelu, same]),
    "gelu_no_bias": (lambda: FusedDenseGeluDense(8, 16, 3, bias=False), [gelu, same]),
}
every_model = pytest.mark.parametrize("name", MODELS)
main_models = pytest.mark.parametrize("name", ["relu", "dense", "gelu"])


def draw(*shape, device, dtype=F64):
    """Multiples of 1/4, so that rounding cannot move a value across ReLU's kink."""
    return (torch.randint(-3, 4, shape) / 4).to(device, dtype).requires_grad_()


def build(name, device, dtype=F64):
    model = MODELS[name][0]().to(device, dtype)
    for parameter in model.parameters():
        parameter.data = draw(*parameter.shape, device=device, dtype=dtype).data
    return model


def reference(name, x, parameters):
    matrices, vectors = ([p for p in parameters if p.dim() == rank] for rank in (2, 1))
    for index, activation in enumerate(MODELS[name][1]):
        x = activation(x @ matrices[index].t() + (vectors[index] if vectors else 0))
    return x


def expected(name, leaves, grad):
    leaves = [exact(leaf).requires_grad_() for leaf in leaves]
    y = reference(name, leaves[0], leaves[1:])
    return [y.detach(), *torch.autograd.grad(y, leaves, exact(grad))]


def assert_near(results, wanted, dtype):
    """Equal but for the roundings of the few stored tensors on the way."""
    assert len(results) == len(wanted)
    for got, want in zip(results, wanted):
        assert_rounded(got, want, dtype, 4 if dtype in (F16, BF16) else 32)


def check(name, model, x, function=None, dtype=None):
    leaves = [x, *model.parameters()]
    y = (function or model)(x)
    assert y.dtype is (dtype or x.dtype)
    grad = draw(*y.shape[::-1], device=x.device, dtype=y.dtype).detach().permute(*reversed(range(y.dim())))
    before = snapshot([grad, y, x])
    grads = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    assert_near([y, *grads], expected(name, leaves, grad), y.dtype)
    assert_same([grad, y, x], before)
    return y, grad, grads


@every_model
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_values_and_repeated_backward(name, dtype, device):
    model, x = build(name, device, dtype), draw(6, 8, device=device, dtype=dtype)
    y, grad, grads = check(name, model, x)
    assert_same(torch.autograd.grad(y, [x, *model.parameters()], grad), grads)


@main_models
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3, 2)], ids=str)
def test_leading_dimensions_and_strides(name, leading, device):
    check(name, build(name, device), draw(*leading, 16, device=device)[..., ::2])


@pytest.mark.parametrize("name", ["relu", "gelu"])
@pytest.mark.parametrize("rows", [1100, 4500])
def test_bias_gradients_over_many_tiles(name, rows, device):
    check(name, build(name, device, F32), draw(rows, 8, device=device, dtype=F32))


@pytest.mark.parametrize("dtype", [F16, F32], ids=name_of)
def test_every_way_of_launching(gpu, dtype):
    for rows, width in itertools.product([1, 1025, 4096, 4097, 70000], [1, 3, 6, 12, 72, 264, 1030]):
        x, weight, bias = (draw(*shape, device=gpu, dtype=dtype) for shape in [(rows, 8), (width, 8), (width,)])
        y, grad = mlp_function(1, 1, x, weight, bias), draw(rows, width, device=gpu, dtype=dtype).detach()
        before = (grad * (y > 0)).double()
        for got, want in zip(torch.autograd.grad(y, [x, bias], grad), [before @ weight.double(), before.sum(0)]):
            assert_rounded(got, exact(want), dtype)


def test_a_small_batch_takes_one_launch_for_each_layer(emulated, monkeypatch):
    monkeypatch.delenv("APOGEE_BACKEND")
    y, before = build("relu", "cpu")(draw(6, 8, device="cpu")), len(emulated.cuda.launches)
    y.sum().backward()
    assert emulated.cuda.launches[before:] == ["differentiate"] * 2


@needs_torch(1, 11)
@pytest.mark.parametrize("name", ["relu", "sigmoid", "gelu"])
def test_a_vectorized_jacobian(name, device):
    model, x = build(name, device), draw(2, 2, 8, device=device)
    want = jacobian(lambda x: reference(name, x, [exact(each) for each in model.parameters()]), exact(x))
    assert_near([jacobian(model, x, vectorize=True)], [want], F64)


def as_function(name, x, *parameters):
    if name.startswith("dense"):
        return (FusedDenseFunc if len(parameters) == 2 else DenseNoBiasFunc).apply(x, *parameters)
    if name == "gelu":
        return FusedDenseGeluDenseFunc.apply(x, *parameters)
    return MlpFunction.apply(1, 1 if name == "relu" else 2, x, *parameters[::2], *parameters[1::2])


@pytest.mark.parametrize("name", ["relu", "sigmoid", "dense", "dense_no_bias", "gelu"])
def test_functions_have_first_and_second_derivatives(name, device):
    model, x = build(name, device), draw(2, 3, 8, device=device)
    check(name, model, x, lambda x: as_function(name, x, *model.parameters()))

    def second(y, leaves):
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    leaves = [x, *model.parameters()]
    copies = [exact(leaf).requires_grad_() for leaf in leaves]
    want = second(reference(name, copies[0], copies[1:]), copies)
    assert_near(second(as_function(name, *leaves), leaves), want, F64)


@pytest.mark.parametrize("name", ["relu", "gelu"])
@pytest.mark.parametrize("place", range(5))
def test_one_operand_needs_a_gradient(name, place, device):
    leaves = [draw(3, 8, device=device), *build(name, device).parameters()]
    y = as_function(name, *(leaf if index == place else leaf.detach() for index, leaf in enumerate(leaves)))
    want = expected(name, leaves, torch.ones_like(y))[1 + place]
    assert_near(torch.autograd.grad(y.sum(), leaves[place]), [want], F64)


def test_writing_into_the_result(device):
    x = draw(2, 3, 8, device=device)
    model = build("none", device)
    check("none", model, x, lambda x: model(x).mul_(1))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        build("relu", device)(x).sub_(1).sum().backward()


@pytest.mark.parametrize("name", ["relu", "sigmoid", "none", "relu_no_bias"])
def test_mlp_extension(name, device):
    model, x = build(name, device), draw(6, 8, device=device)
    inputs = [x, *model.weights, *model.biases]
    forward = mlp_cuda.forward(model.bias, model.activation, inputs)
    grad = torch.randn_like(forward[0])
    results = [forward[0], *mlp_cuda.backward(model.bias, model.activation, grad, forward, inputs)]
    assert_near(results, expected(name, inputs, grad), F64)
    assert forward[1].dim() == 1 and not any(result.requires_grad for result in results)


def test_dense_extension_ignores_autocast(device):
    x, grad = draw(2, 3, 8, device=device, dtype=F32), torch.randn(2, 3, 3, device=device)
    w1, b1, w2, b2 = build("gelu", device, F32).parameters()
    with torch.autocast(device.type, dtype=BF16):
        hidden, y, before = fused_dense_cuda.linear_gelu_linear_forward(x, w1, b1, w2, b2)
        both = [y, *fused_dense_cuda.linear_gelu_linear_backward(x, before, hidden, w1, w2, grad)]
        one = [fused_dense_cuda.linear_bias_forward(x, w1, b1), *fused_dense_cuda.linear_bias_backward(x, w1, hidden)]
    assert_near(both, expected("gelu", [x, w1, b1, w2, b2], grad), F32)
    assert_near(one, expected("dense", [x, w1, b1], hidden), F32)
    assert all(result.dtype is F32 and not result.requires_grad for result in both + one)


@main_models
def test_autocast(name, device):
    model, dtype = build(name, device, F32), F16 if device.type == "cuda" else BF16
    function = torch.autocast(device.type, dtype=dtype)(model.forward)
    grads = check(name, model, draw(6, 8, device=device, dtype=F32), function, dtype)[2]
    assert all(grad.dtype is F32 for grad in grads)


@main_models
@pytest.mark.parametrize("dtype", [F16, F32], ids=name_of)
def test_under_o1_the_input_decides_the_dtype(name, dtype, device):
    model, x = build(name, device, F32), draw(6, 8, device=device, dtype=dtype)
    leaves = [x, *model.parameters()]
    y = amp.initialize(model, opt_level="O1", verbosity=0)(x)
    results = [y, *torch.autograd.grad(y, leaves, torch.ones_like(y))]
    amp.deinitialize()
    assert y.dtype is dtype
    assert_near(results, expected(name, leaves, torch.ones_like(y)), dtype)


@needs_torch(2, 4)
@main_models
def test_compiles_in_one_graph(name, device):
    torch._dynamo.reset()
    model, x = build(name, device), draw(6, 8, device=device)
    for function in (model, lambda x: as_function(name, x, *model.parameters())):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        y = compiled(x)
        leaves = [x, *model.parameters()]
        assert_near([y, *torch.autograd.grad(y.sum(), leaves)], expected(name, leaves, torch.ones_like(y)), F64)


@main_models
def test_tracing_and_pickling(name):
    model, x = build(name, "cpu"), draw(6, 8, device="cpu")
    traced = [torch.jit.trace(model, x[:2])] if HAS_TORCHSCRIPT else []
    for copy in (*traced, torch.fx.symbolic_trace(model), pickle.loads(pickle.dumps(model))):
        assert_near([copy(x)], [model(x).detach()], F64)


@main_models
def test_pickles_with_the_released_names(name):
    model, x = build(name, "cpu"), draw(6, 8, device="cpu")
    old_home = b"apogee.nn.mlp" if name == "relu" else b"apogee.nn.dense"
    data = pickle.dumps(model, protocol=2).replace(type(model).__module__.encode(), old_home)
    assert old_home in data
    assert_same(pickle.loads(data)(x), model(x))


def test_mlp_uses_its_registered_parameters():
    model = MLP([4, 3, 2])
    vars(model).update(weights=model.weights, biases=model.biases)  # as in Apex's pickles
    model = pickle.loads(pickle.dumps(model))
    model.weight_1 = nn.Parameter(torch.zeros(2, 3))
    assert_same(model(torch.ones(4)), model.bias_1.relu())
    assert "weights" not in vars(model)
    assert list(model.state_dict()) == ["weight_0", "bias_0", "weight_1", "bias_1"]
    assert model.extra_repr() == "MLP sizes: [4, 3, 2], Bias=1, activation=1"


def test_initial_values():
    torch.manual_seed(1)
    model, dense = MLP([4, 6, 2]), FusedDense(4, 6)
    torch.manual_seed(1)
    draws = [
        torch.empty(shape).normal_(std=v**0.5) for shape, v in [((6, 4), 0.2), ((2, 6), 0.25), (6, 1 / 6), (2, 0.5)]
    ]
    assert_near([*model.weights, *model.biases, dense.weight], list(map(exact, [*draws, nn.Linear(4, 6).weight])), F32)
    assert not dense.bias.detach().any()


X, W, B = torch.ones(2, 4), torch.ones(3, 4), torch.ones(3)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: MLP([4, 2], activation="tanh"), TypeError, "activation"),
        (lambda: MLP([4]), ValueError, "mlp_sizes"),
        (lambda: mlp_function(1, 3, X, W, B), RuntimeError, "activation"),
        (lambda: mlp_function(1, 1, X, W), RuntimeError, "a weight and a bias"),
        (lambda: mlp_function(0, 1, X, W, W), RuntimeError, "weight of layer 1 has shape"),
        (lambda: mlp_function(0, 1, X.long(), W), RuntimeError, "input must be float"),
        (lambda: FusedDense(4, 3)(X.half()), RuntimeError, "weight is torch.float32"),
        (lambda: FusedDense(4, 3)(X[0, 0]), RuntimeError, "at least one dimension"),
        (lambda: FusedDenseFunc.apply(X, W, B[:1]), RuntimeError, "bias has shape"),
        (lambda: fused_dense._fused_dense(X, W, B[:1]), RuntimeError, "bias has shape"),
        (lambda: fused_dense._fused_dense_gelu_dense(X, W, B, W.t(), B[:1]), RuntimeError, "bias of layer 1"),
        (lambda: DenseNoBiasFunc.apply(X, B), RuntimeError, "weight must be a matrix"),
        (lambda: fused_dense_cuda.linear_bias_backward(X, W, X), RuntimeError, "gradient has shape"),
        (lambda: mlp_cuda.backward(0, 1, X[:, :3], [X[:, :3], B], [X, W]), RuntimeError, "reserved"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
