"""What holds for every op, on the samples that it declares, beside torch's own operators in float64."""

import itertools

import pytest
import torch
from torch.autograd import grad

from apex import amp
from apogee import backend
from apogee._ops.sample import Maker, all_samples
from apogee.testing import gradcheck, gradgradcheck
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of, snapshot
from support.machine import needs_torch
from support.samples import leaves_of, outcome, outputs_of, widened

SAMPLES = all_samples()
every_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
SIZES = [pytest.param(each, size, id=f"{each.name}-{size}") for each in SAMPLES for size in each.checked]


def tiny(sample, device, dtype=F64):
    return sample.inputs(Maker(torch.device(device), dtype), *sample.checked[0])


@pytest.mark.parametrize("sample, size", SIZES)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
def test_values_and_gradients_are_rounded_once(device, sample, size, dtype):
    inputs = sample.inputs(Maker(device, F64 if sample.multiplies_matrices else dtype), *size)
    before, results = snapshot(inputs), outcome(sample.ours, inputs)
    for index, (got, want) in enumerate(zip(results, outcome(sample.torchs, widened(inputs)))):
        if sample.keeps_output and index > 0 and dtype is BF16:
            assert_rounded(got, want.detach(), arithmetic=BF16, operations=1)
        else:
            assert_rounded(got, want.detach(), operations=64 if sample.multiplies_matrices else 16)
    assert_same([inputs, outcome(sample.ours, inputs)], [before, results])


@every_sample
def test_finite_differences(device, sample):
    inputs = tiny(sample, device)
    assert gradcheck(sample.ours, inputs, fast_mode=True) and gradgradcheck(sample.ours, inputs, fast_mode=True)


def curve(function, inputs):
    """A function of one number, whose derivatives mix those of all the op's outputs in all its inputs."""

    def at(t):
        moved = [x.detach() + t * x.detach().cos() if getattr(x, "requires_grad", False) else x for x in inputs]
        return sum(output.sin().sum() for output in outputs_of(function, moved))

    return at


def derivative(function, mode):
    if mode == "reverse":
        return torch.func.grad(function)
    return lambda t: torch.func.jvp(function, (t,), (torch.ones_like(t),))[1]


def three_derivatives(function, t):
    found = [function(t.requires_grad_())]
    for _ in range(3):
        found += grad(found[-1], t, create_graph=True)
    return torch.stack(found[1:]).detach()


def by_differences(sample, inputs):
    """Torch's own third derivatives can be wrong, so these come from its first ones."""
    function, step = curve(sample.torchs, widened(inputs)), 1e-3
    points = [torch.tensor(step * k, dtype=F64, requires_grad=True) for k in range(-2, 3)]
    slopes = torch.stack([grad(function(t), t)[0] for t in points])
    weights = torch.tensor([[0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]], dtype=F64) / 12
    return weights @ slopes / step ** torch.arange(3, dtype=F64)


@every_sample
@pytest.mark.parametrize("choice", ["given", "auto"])
def test_three_derivatives_in_reverse(device, monkeypatch, sample, choice):
    if choice == "auto":  # under which torch's own operators serve inputs this small
        monkeypatch.delenv("APOGEE_BACKEND")
    inputs = tiny(sample, device)
    found = three_derivatives(curve(sample.ours, inputs), torch.zeros((), dtype=F64, device=device))
    torch.testing.assert_close(exact(found), by_differences(sample, inputs), rtol=1e-6, atol=1e-6)


@every_sample
@needs_torch(2, 1)
def test_three_derivatives_in_each_mix_of_modes(sample):
    inputs, zero = tiny(sample, "cpu"), torch.zeros((), dtype=F64)
    wanted = by_differences(sample, inputs)
    for modes in itertools.chain(*(itertools.product(["reverse", "forward"], repeat=order) for order in (1, 2, 3))):
        function = curve(sample.ours, inputs)
        for mode in modes:
            function = derivative(function, mode)
        torch.testing.assert_close(function(zero), wanted[len(modes) - 1], rtol=1e-6, atol=1e-6, msg=str(modes))


@every_sample
@needs_torch(1, 11)
def test_batched_gradients(device, sample):
    inputs = tiny(sample, device)
    output = outputs_of(sample.ours, inputs)[0]
    directions, leaves = torch.randn(2, *output.shape).to(output), leaves_of(inputs)[:1]
    (batched,) = grad(output, leaves, (directions,), retain_graph=True, is_grads_batched=True)
    assert_rounded(
        batched, exact(torch.stack([grad(output, leaves, each, retain_graph=True)[0] for each in directions]))
    )


@every_sample
def test_inference_mode_outranks_enable_grad(device, sample):
    inputs = tiny(sample, device)
    with torch.inference_mode():
        fresh = [inputs[0].clone(), *inputs[1:]]
        want = outputs_of(sample.ours, fresh)
        with torch.enable_grad():
            for got, wanted in zip(outputs_of(sample.ours, fresh), want):
                assert_rounded(got, exact(wanted))


@every_sample
def test_each_leaf_alone_gets_its_gradient(device, sample):
    inputs = tiny(sample, device)
    leaves = leaves_of(inputs)
    for leaf, want in zip(leaves, outcome(sample.ours, inputs)[-len(leaves) :]):
        alone = [x.detach() if torch.is_tensor(x) and x is not leaf else x for x in inputs]
        assert_rounded(outcome(sample.ours, alone)[-1], exact(want))


@every_sample
def test_inputs_at_odd_addresses_and_with_gaps(device, sample):
    def shifted(x, gap):
        memory = x.new_zeros(1 + gap * x.numel())[1::gap]
        return memory.view(x.shape).copy_(x.detach()).requires_grad_(x.requires_grad)

    inputs = tiny(sample, device)
    for gap in (1, 2):
        moved = [shifted(x, gap) if torch.is_tensor(x) else x for x in inputs]
        for got, want in zip(outcome(sample.ours, moved), outcome(sample.ours, inputs)):
            assert_rounded(got, exact(want))


@every_sample
def test_an_output_can_be_changed_in_place(device, sample):
    output = outputs_of(sample.ours, tiny(sample, device))[0]
    assert output.mul_(2).requires_grad


@pytest.mark.parametrize(
    "sample", [each for each in SAMPLES if not each.multiplies_matrices], ids=lambda each: each.name
)
def test_autocast_and_o1_change_nothing(device, sample):
    inputs = tiny(sample, device, F16 if device.type == "cuda" else F32)
    wanted = outcome(sample.ours, inputs)
    with torch.autocast(device.type, dtype=BF16):
        assert_same(outputs_of(sample.ours, inputs), wanted[: -len(leaves_of(inputs))])
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(outcome(sample.ours, inputs), wanted)


@every_sample
@needs_torch(2, 4)
@pytest.mark.parametrize("target", ["kernels", "portable"])
def test_it_compiles_in_one_graph(kernels, monkeypatch, sample, target):
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    monkeypatch.setenv("APOGEE_BACKEND", target)
    torch.compiler.reset()
    graphs = []
    compiler = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    inputs, compiled = tiny(sample, kernels), torch.compile(sample.ours, backend=compiler, fullgraph=True)
    for got, want in zip(outcome(compiled, inputs), outcome(sample.ours, inputs)):
        assert_rounded(got, exact(want), operations=64)
    assert target == "portable" or ["ops.apogee" in code for code in graphs] == [sample.is_registered] * 2


@every_sample
@needs_torch(2, 4)
def test_the_operators_describe_their_results_truly(kernels, sample):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "apogee":
                calls.append((function, snapshot(args)))
            return function(*args, **(kwargs or {}))

    calls, inputs = [], sample.inputs(Maker(kernels, F32), *sample.checked[min(1, len(sample.checked) - 1)])
    with Watch():
        outcome(sample.ours, inputs)
    assert bool(calls) == sample.is_registered and backend(kernels) == "kernels"
    for operator, args in calls:
        torch.library.opcheck(operator, tuple(args), test_utils=("test_schema", "test_faketensor"))


@every_sample
def test_nothing_waits_for_the_gpu_and_a_graph_replays(gpu, sample):
    inputs, stream, graph = tiny(sample, gpu, F16), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        outcome(sample.ours, inputs)
    with torch.cuda.graph(graph, stream=stream):
        captured = outcome(sample.ours, inputs)
    for leaf in leaves_of(inputs):
        leaf.detach().mul_(0.5)
    graph.replay()
    assert_same(captured, outcome(sample.ours, inputs))
