"""The values that amp_C's functions write."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import amp_C
import apogee
from support import formulas
from support.amp_c_cases import CASES, check, draw, make_flag, make_lists
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of, snapshot

SHAPES = [(7,), (0,), (33, 5), (), (8192 + 5,), (0, 3)]
every_case = pytest.mark.parametrize("name", CASES)


@every_case
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_each_dtype(device, name, dtype):
    check(CASES[name], make_lists(CASES[name], SHAPES, dtype, device), device)


@every_case
def test_each_tensor_keeps_its_own_dtype(device, name):
    case = CASES[name]
    first = make_lists(case, [(40,), (9,)], [F16, F32, F32, F32, BF16], device)
    second = make_lists(case, [(17,)], [F32, BF16, F64, F16, F32], device)
    check(case, [[a[0], b[0], a[1]] for a, b in zip(first, second)], device)


@st.composite
def placements(draw_from, shape):
    """A function that puts values into memory with some order of dimensions, gaps and an offset."""
    order = draw_from(st.permutations(range(len(shape))))
    gap, offset = draw_from(st.sampled_from([1, 1, 1, 2])), draw_from(st.sampled_from([0, 0, 1, 3, 8]))

    def place(values, dtype, device):
        strides, step = [0] * len(shape), gap
        for dim in order:
            strides[dim], step = step, step * max(shape[dim], 1)
        memory = torch.full((offset + step + 8,), 7.0, dtype=dtype, device=device)
        return memory.as_strided(shape, strides, offset).copy_(values), memory

    return place


shapes = st.one_of(
    st.lists(st.integers(0, 5), max_size=4).map(tuple),
    st.sampled_from([(2047,), (2048,), (2, 2049), (4096, 2), (8193,)]),
)


@every_case
@settings(max_examples=8)
@given(data=st.data())
def test_any_shapes_strides_offsets_and_lengths(device, mixed_paths, name, data):
    case = CASES[name]
    torch.manual_seed(data.draw(st.integers(0, 99)))
    lists, memories = [[] for _ in case.lists], []
    for shape in data.draw(st.lists(shapes, max_size=5)):
        dtype, shared, alike = (
            data.draw(st.sampled_from(FLOATS)),
            data.draw(placements(shape)),
            data.draw(st.booleans()),
        )
        for tensors, kind in zip(lists, case.lists):
            tensor, memory = (shared if alike else data.draw(placements(shape)))(draw(kind, shape), dtype, device)
            tensors.append(tensor)
            memories.append((tensor, memory))
    check(case, lists, device)
    for tensor, memory in memories:  # nothing was written around the tensors
        tensor.fill_(7.0)
        assert bool((memory == 7).all())


@every_case
def test_parameters_are_written_without_autograd_noticing(device, name):
    case = CASES[name]
    lists = [[torch.nn.Parameter(t) for t in tensors] for tensors in make_lists(case, [(5,)], F32, device)]
    versions = [tensors[0]._version for tensors in lists]
    check(case, lists, device)
    assert [tensors[0]._version for tensors in lists] == versions
    assert all(tensors[0].is_leaf for tensors in lists)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("adam_c", "adam_m", "sgd", "lamb_mp"))])
def test_a_set_flag_skips_everything(device, name):
    lists, flag = make_lists(CASES[name], SHAPES, [F16, F32, F32, F32, F32], device), make_flag(device, 1)
    before = snapshot(lists)
    CASES[name].call(flag, lists)
    assert_same(lists, before)
    assert flag.item() == 1


@pytest.mark.parametrize("bad", [float("inf"), float("-inf"), float("nan")])
@pytest.mark.parametrize("position", [5, 8195])
@pytest.mark.parametrize(
    "name, column, flagged",
    [("scale", 0, 1), ("axpby", 0, 1), ("axpby", 1, 1), ("l2norm_scale", 0, 1), ("novograd", 0, 1),
     ("novograd_max_inside", 0, 1), ("lamb", 1, 1), ("lamb_mp", 0, 1), ("adamw", 0, 0), ("sgd", 0, 0)],
)  # fmt: skip
def test_which_functions_flag_non_finite_input(device, name, column, flagged, position, bad):
    lists, flag = make_lists(CASES[name], [(3,), (8197,)], F32, device), make_flag(device)
    lists[column][1][position] = bad
    CASES[name].call(flag, lists)
    assert flag.item() == flagged


@pytest.mark.parametrize("checked, flags", [(0, [1, 0]), (1, [0, 1]), (2, [0, 0])])
def test_axpby_checks_only_what_it_is_told_to(device, checked, flags):
    for column, expected in enumerate(flags):
        lists, flag = make_lists(CASES["axpby"], [(3,)], F32, device), make_flag(device)
        lists[column][0][1] = float("nan")
        amp_C.multi_tensor_axpby(333, flag, lists, 1.0, 1.0, checked)
        assert flag.item() == expected


def test_scale_ignores_overflow_of_its_own_making_and_works_in_place(device):
    xs, flag = [torch.tensor([6e4, 3e4, 1.0], dtype=F16, device=device)], make_flag(device)
    amp_C.multi_tensor_scale(333, flag, [xs, xs], 2.0)
    assert (xs[0].tolist(), flag.item()) == ([float("inf"), 6e4, 2.0], 0)


def test_lamb_mp_finishes_a_step_that_sets_the_flag(device):
    case, flag = CASES["lamb_mp"], make_flag(device)
    lists = [a + b for a, b in zip(make_lists(case, [(4,)], F16, device), make_lists(case, [(4,)], F32, device))]
    lists[0][0][0] = float("nan")
    want = case.formula(1, *(exact(tensors[1]) for tensors in lists))[1]
    case.call(flag, lists)
    assert flag.item() == 1
    assert_rounded(lists[1][1], want)


def test_lamb_takes_its_step_from_moments_that_float16_cannot_hold(device):
    g, p, m, v = ([torch.full((4,), value, dtype=F16, device=device)] for value in (1e-3, 1.0, 0.0, 0.0))
    amp_C.multi_tensor_lamb(333, make_flag(device), [g, p, m, v], 0.125, 0.9, 0.999, 1e-8, 1, 1, 0.0, 1, 1, 0.5, 1.0)
    assert p[0].tolist() == [0.875] * 4


@pytest.mark.parametrize("step", [1, 2, 299, 301, 5000, 10**7])
def test_bias_correction_is_accurate_at_any_step(device, step):
    if device.type == "cuda" and apogee.backend(device) == "portable":
        pytest.skip("this is torch's own fused Adam, which rounds the betas to float32")
    lists = make_lists(CASES["adam_capturable"], [(64,)], F32, device)
    lists[1][0].zero_()
    options = dict(betas=(0.9, 0.999), eps=1e-8, step=step, decay=0.0, decoupled=True)
    want = formulas.adam(*(exact(tensors[0]) for tensors in lists), 1.0, **options)[0] * 64
    one, count = torch.ones(1, device=device), torch.tensor([step], dtype=torch.int32, device=device)
    amp_C.multi_tensor_adam_capturable(333, make_flag(device), lists, one * 64, 0.9, 0.999, 1e-8, count, 1, 1, 0.0, one)
    assert_rounded(lists[1][0], want)


def test_float16_sgd_rounds_its_step_as_torch_does(device):
    g, p = (torch.rand(500).to(device, F16) for _ in range(2))
    want = (p.float() - (g.float() * 0.3).half().float()).half()
    amp_C.multi_tensor_sgd(333, make_flag(device), [[g], [p], [g * 0]], 0.0, 0.0, 0.0, 0.3, False, False, False, 1.0)
    assert_same(p, want)


def test_every_float_argument_may_be_a_tensor(device):
    lists = make_lists(CASES["adamw"], [(64,)], F32, device)
    options = dict(betas=(0.5, 0.75), eps=0.125, step=2, decay=0.25, decoupled=True)
    want = formulas.adam(*(exact(tensors[0]) for tensors in lists), 0.5, **options)[0]
    lr, beta1, beta2, eps, decay = (torch.tensor([x], device=device) for x in (0.5, 0.5, 0.75, 0.125, 0.25))
    amp_C.multi_tensor_adam(333, make_flag(device), lists, lr.cpu(), beta1, beta2, eps, 2, 1, 1, decay)
    assert_rounded(lists[1][0], want)


def test_a_list_with_an_integer_counter_is_scaled(device):
    sources = [torch.tensor([3.0], device=device), torch.tensor(2**40 + 1, device=device)]
    targets = [torch.zeros_like(source) for source in sources]
    amp_C.multi_tensor_scale(333, make_flag(device), [sources, targets], 1.0)
    assert [target.item() for target in targets] == [3.0, 2**40 + 1]
