"""Pairing, caching, the choice of backend, and bad input."""

import gc
import weakref

import pytest
import torch

import amp_C
import apogee
from apogee._multi_tensor.cache import BoundedCache
from apogee._runtime import backend
from support.amp_c_cases import CASES, check, make_flag, make_lists
from support.compare import F32, assert_same, snapshot


def double(source, target):
    amp_C.multi_tensor_scale(333, make_flag(source.device), [[source], [target]], 2.0)


def test_one_shape_pairs_by_index(device, mixed_paths):
    source = torch.randn(2, 3, 4, 5, device=device)
    target = torch.empty_like(source, memory_format=torch.channels_last)
    double(source, target)
    assert_same(target, source * 2)


@pytest.mark.parametrize("gap", [1, 2])
def test_different_shapes_pair_in_memory_order(device, mixed_paths, gap):
    shaped = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    flat, back = torch.empty(120 * gap, device=device)[::gap], torch.empty_like(shaped)
    double(shaped, flat)
    double(flat, back)
    assert_same([flat, back], [shaped.permute(0, 2, 3, 1).reshape(-1) * 2, shaped * 4])


def test_strides_of_single_dimensions_mean_nothing(device):
    source = torch.randn(12, device=device).as_strided((4, 3, 1, 1), (3, 1, 3, 3))
    target = torch.empty(4, 3, 1, 1, device=device)
    double(source, target)
    assert_same(target, source * 2)


@pytest.mark.parametrize(
    "change",
    [lambda x: x.clone(), lambda x: x.t(), lambda x: x.view(torch.bfloat16), lambda x: x[:2]],
    ids=["moved", "transposed", "another_dtype", "shorter"],
)
def test_a_tensor_that_changed_since_the_last_call_is_noticed(device, mixed_paths, change):
    sources = [torch.randn(4, 4).to(device, torch.half) for _ in range(3)]
    targets = [torch.empty(4, 4, device=device) for _ in range(3)]
    amp_C.multi_tensor_scale(333, make_flag(device), [sources, targets], 1.0)
    sources[1].data = change(sources[1].data)
    memory = targets[1].data.zero_()
    targets[1].data = memory[: len(sources[1])]
    amp_C.multi_tensor_scale(333, make_flag(device), [sources, targets], 2.0)
    assert_same(targets, [source.float() * 2 for source in sources])
    assert not memory[len(sources[1]) :].any()


def test_the_caches_keep_no_tensor_alive(device):
    lists = make_lists(CASES["adamw"], [(5,)], F32, device)
    check(CASES["adamw"], lists, device)
    watched = weakref.ref(lists[1][0])
    del lists
    gc.collect()
    assert watched() is None


def test_the_cache_drops_the_least_recently_used():
    cache = BoundedCache(budget=5)
    cache.put("a", 1, cost=2)
    cache.put("b", 2, cost=2)
    cache.get("a")
    cache.put("c", 3, cost=2)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_launches_do_not_grow_with_the_number_of_tensors(device, monkeypatch):
    if apogee.backend(device) != "kernels":
        pytest.skip("the portable path launches no kernel of ours")
    from apogee._runtime.gpu import Kernel

    launches, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda *args, **options: (launches.append(1), launch(*args, **options)))
    check(CASES["adamw"], make_lists(CASES["adamw"], [(n % 7,) for n in range(150)], F32, device), device)
    assert len(launches) == 1


@pytest.mark.parametrize("name", ["scale", "lamb", "novograd_max_inside"])
def test_programs_that_take_several_tiles(device, monkeypatch, name):
    if apogee.backend(device) != "kernels":
        pytest.skip("the portable path has no programs")
    from apogee._multi_tensor import launch, table

    monkeypatch.setattr(launch, "make_grid", lambda sizes, rows, tile, *_: table.make_grid(sizes, rows, tile, 2, 1))
    check(CASES[name], make_lists(CASES[name], [(50001,), (3,), (16384,)], F32, device), device)


def replace(column, row, make):
    return lambda lists: lists[column].__setitem__(row, make(lists[column][row]))


@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (lambda lists: lists.pop(), RuntimeError, r"tensor_lists.size\(\) != depth"),
        (lambda lists: lists[2].pop(), RuntimeError, r"Size mismatch among tensor lists: tensor_lists\[2\]"),
        (replace(3, 1, lambda x: x[:4]), RuntimeError, r"Size mismatch: tensor_lists\[3\]\[1\]"),
        (replace(2, 1, lambda x: x.int()), RuntimeError, r"tensor_lists\[2\]\[1\].*not implemented for 'Int'"),
        (replace(2, 1, lambda x: x.to("meta")), RuntimeError, r"tensor_lists\[2\]\[1\].*not on the same device"),
        (replace(1, 1, lambda x: x[:1].expand(6)), RuntimeError, r"tensor_lists\[1\]\[1\] cannot be written"),
        (replace(0, 1, lambda x: x.to_sparse()), RuntimeError, r"tensor_lists\[0\]\[1\] must be dense"),
        (replace(0, 1, lambda x: 1.0), TypeError, r"tensor_lists\[0\]\[1\] must be a tensor"),
    ],
)
def test_bad_lists_are_named_before_anything_is_written(device, mixed_paths, spoil, error, message):
    lists = make_lists(CASES["adamw"], [(5,), (6,)], F32, device)
    CASES["adamw"].call(make_flag(device), lists)
    good = [tensors[0] for tensors in lists]
    before = snapshot(good)
    spoil(lists)
    with pytest.raises(error, match=message):
        amp_C.multi_tensor_adam(333, make_flag(device), lists, 0.1, 0.9, 0.99, 1e-8, 1, 1, 1, 0.0)
    assert_same(good, before)


@pytest.mark.parametrize(
    "make_args, error, message",
    [
        (lambda flag: (333, flag.float(), 2.0), RuntimeError, "noop_flag must be torch.int32"),
        (lambda flag: (333, flag[:0], 2.0), RuntimeError, "noop_flag .* at least one element"),
        (lambda flag: (333, flag.to("meta"), 2.0), RuntimeError, "noop_flag .* not on the same device"),
        (lambda flag: (333, 0, 2.0), TypeError, "noop_flag must be a tensor"),
        (lambda flag: (0, flag, 2.0), RuntimeError, "chunk_size must be positive"),
        (lambda flag: (333, flag, torch.ones(2)), RuntimeError, "scale must have 1 element"),
        (lambda flag: (333, flag, None), TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(device, make_args, error, message):
    xs = [torch.ones(3, device=device)]
    chunk_size, flag, scale = make_args(make_flag(device))
    with pytest.raises(error, match=message):
        amp_C.multi_tensor_scale(chunk_size, flag, [xs, xs], scale)
    assert xs[0].tolist() == [1, 1, 1]


def test_per_tensor_arguments_must_fit(device):
    lists, short = make_lists(CASES["lamb_stage2"], [(2,), (2,)], F32, device), torch.ones(1, device=device)
    with pytest.raises(RuntimeError, match="per_tensor_param_norm must have 2 element"):
        amp_C.multi_tensor_lamb_stage2_cuda(333, make_flag(device), lists, short, short, 0.1, 0.1)


def test_demanding_kernels_raises_where_it_would_fall_back(monkeypatch):
    monkeypatch.setenv("APOGEE_BACKEND", "kernels")
    x = torch.ones(6)[::2]
    with pytest.raises(RuntimeError, match=r"APOGEE_BACKEND=kernels.*tensor_lists\[0\]\[0\] has gaps"):
        double(x, x)
    assert x.tolist() == [1, 1, 1]


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("APOGEE_BACKEND", "cuda")
    with pytest.raises(ValueError, match="APOGEE_BACKEND is 'cuda'"):
        apogee.backend("cpu")


def test_a_gpu_without_kernels_warns_once(monkeypatch, recwarn):
    monkeypatch.setitem(backend._gpus, torch.device("cuda:0"), "there is no compiler")
    monkeypatch.setattr(backend, "_warned", set())
    assert [apogee.backend("cuda:0") for _ in range(3)] == ["portable"] * 3
    assert ["there is no compiler" in str(warning.message) for warning in recwarn] == [True]
