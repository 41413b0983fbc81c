"""bfloat16 state with stochastic rounding."""

import copy
import io
import math

import pytest
import torch

from apex import amp
from apex.optimizers import FusedAdam, FusedSGD
from support import formulas
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of, snapshot
from support.machine import needs_torch
from support.optimizers import LEAN_RECIPES, make_params, set_grads, train

every_recipe = pytest.mark.parametrize("name", LEAN_RECIPES)
both_kinds = pytest.mark.parametrize("name", ["lean_adam", "lean_sgd"])
COUNT = 2**14


def filled(value, device, count=COUNT, grad=1.0):
    param = torch.nn.Parameter(torch.full((count,), value, dtype=BF16, device=device))
    param.grad = torch.full_like(param, grad)
    return param


def state_tensors(optimizer):
    return [state[key] for state in optimizer.state.values() for key in optimizer._STATE_KEYS]


def assert_a_neighbour(got, want):
    """`got` is one of the two bfloat16 numbers around `want`, but for the error of float32 arithmetic."""
    spacing = 2 ** (want.abs().log2().floor() - 7)
    assert got.dtype is BF16 and bool(((exact(got) - want).abs() < spacing + 2**-19).all())


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_adam_stores_a_neighbour_of_each_exact_result(device, dtype):
    params = make_params(device, dtype, [(2100,), (0,), (9, 5), ()])
    optimizer = FusedAdam(params, lr=0.125, weight_decay=0.25, state_dtype=BF16)
    for step in (1, 2):
        set_grads(params, step)
        options = dict(betas=(0.9, 0.999), eps=1e-8, step=step, decay=0.25, decoupled=True)
        moments = [[exact(optimizer.state[p].get(key, p * 0)) for key in ("exp_avg", "exp_avg_sq")] for p in params]
        wanted = [formulas.adam(exact(p.grad), exact(p), *each, 0.125, **options) for p, each in zip(params, moments)]
        optimizer.step()
        for param, (weight, exp_avg, exp_avg_sq) in zip(params, wanted):
            (assert_a_neighbour if dtype is BF16 else assert_rounded)(param, weight)
            assert_a_neighbour(optimizer.state[param]["exp_avg"], exp_avg)
            assert_a_neighbour(optimizer.state[param]["exp_avg_sq"], exp_avg_sq)


def mix(bits):
    bits = (bits ^ bits >> 16) * 0x21F0AAAD % 2**32
    bits = (bits ^ bits >> 15) * 0x735A2D97 % 2**32
    return bits ^ bits >> 15


def test_every_backend_and_memory_order_draws_the_documented_bits(device, mixed_paths):
    """A checkpoint goes on alike in any release only while these stay."""
    shapes = [(3,), (2100,), (2, 3, 4, 5), (6, 8), (5,)]
    params = [torch.nn.Parameter(torch.ones(shape, dtype=BF16, device=device)) for shape in shapes]
    params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
    params[3].data = params[3].data[:, ::2]
    optimizer = FusedSGD([{"params": params[:4]}, {"params": params[4:]}], lr=2**-9, state_dtype=BF16)
    for step in (1, 2):
        for param in params[1:]:
            param.data.fill_(1.0)
            param.grad = torch.full_like(param, -1.0)  # a quarter of the way to the next number
        optimizer.step()
        for label, param in zip([1, 2, 3, 0x9E3779B1], params[1:]):
            key = mix((mix(label) + step) % 2**32)
            wanted = [mix((key + place) % 2**32) >> 16 >= 0xC000 for place in range(param.numel())]
            in_memory = param.permute(0, 2, 3, 1) if param.dim() == 4 else param
            assert (in_memory > 1).flatten().tolist() == wanted


@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD])
@pytest.mark.parametrize("start", [1.5, -1.5])
def test_updates_far_below_one_step_add_up(device, kind, start):
    lean, plain, steps, lr = filled(start, device), filled(start, device, 8), 20, 2**-13  # 1/64 of a step
    optimizers = kind([lean], lr=lr, state_dtype=BF16), kind([plain], lr=lr)
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.step()
    assert bool((plain == start).all())
    moves = (start - exact(lean)) * 2**7  # in steps: a binomial count, if each step draws fresh bits
    mean, variance = steps / 64, steps / 64 * 63 / 64
    assert abs(float(moves.mean()) - mean) < 4 * math.sqrt(variance / COUNT)
    assert float(moves.var()) == pytest.approx(variance, rel=0.08)


def test_the_second_moment_decays(device):
    param, steps = filled(1.0, device, grad=0.0), 20
    optimizer = FusedAdam([param], state_dtype=BF16)
    optimizer.step()
    moment = optimizer.state[param]["exp_avg_sq"].fill_(1.5)  # 0.999 times this rounds back to it
    for _ in range(steps):
        optimizer.step()
    assert float(exact(moment).mean()) == pytest.approx(1.5 * 0.999**steps, abs=4 * 2**-8 * math.sqrt(steps / COUNT))


def test_no_two_roundings_share_their_bits(device):
    params = [filled(1.0, device) for _ in range(3)]
    half_way = 1 - 2**-1 * (1 + 2**-8)  # so both moments, like the weights, come to lie between two numbers
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer = FusedAdam(groups, lr=2**-9, betas=(half_way, half_way), state_dtype=BF16)
    optimizer.step()
    ups = torch.stack([(exact(each) > exact(each).min()).double() for each in params + state_tensors(optimizer)])
    signs = 2 * torch.cat([ups, ups.roll(1, 1), ups.roll(2048, 1)]) - 1
    limit = 4.5 / math.sqrt(COUNT)
    assert float(signs.mean(1).abs().max()) < limit
    assert float((signs @ signs.T / COUNT - torch.eye(len(signs))).abs().max()) < limit


def test_special_values_stay_what_they_are(device):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 2**-126, torch.finfo(BF16).max, -3.0]).repeat(40)
    param = torch.nn.Parameter(values.to(device, BF16))
    param.data.view(torch.int16)[0] = -1  # the NaN whose bits would carry into the sign
    param.grad = torch.zeros_like(param)
    FusedSGD([param], lr=1.0, state_dtype=BF16).step()
    assert_same(param.detach(), values.to(BF16))


@every_recipe
def test_a_resumed_run_equals_one_that_never_stopped_whatever_the_seeds(device, name):
    def run(seed, interrupt):
        params = make_params(device, BF16, [(300,), (0,), (9, 5), (40,)])
        optimizer = LEAN_RECIPES[name].build(params)
        torch.manual_seed(seed)
        train(optimizer, params, [0, 1])
        params, optimizer = interrupt(params, optimizer)
        generator = torch.get_rng_state()
        train(optimizer, params, [2, 3])
        assert torch.equal(torch.get_rng_state(), generator)
        return snapshot([params, optimizer.state_dict()])

    def through_a_file(params, optimizer):
        file, params = io.BytesIO(), copy.deepcopy(params)
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        successor = LEAN_RECIPES[name].build(params)
        successor.load_state_dict(torch.load(file, map_location="cpu"))
        return params, successor

    unbroken = run(0, lambda *both: both)
    assert_same(run(1, through_a_file), unbroken)
    assert_same(run(2, lambda *both: copy.deepcopy(both)), unbroken)


@both_kinds
def test_resuming_changes_no_bit_although_it_reorders_the_state(device, mixed_paths, name):
    def run(resume):
        params = make_params(device, BF16, [(8, 8, 3, 3), (2,)])
        optimizer = LEAN_RECIPES[name].build(params)
        train(optimizer, params, [0])
        params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
        if resume:
            optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, params, [1])
        return exact(state_tensors(optimizer)[0])

    # The two may take different paths, whose float32 results can differ in the last bit.
    assert int((run(True) != run(False)).sum()) <= 1


@pytest.mark.parametrize("name", ["lean_adam_one_pass", "lean_sgd_one_pass"])
def test_a_skipped_step_leaves_no_trace(device, name):
    def run(scales):
        params = make_params(device, BF16)
        optimizer = LEAN_RECIPES[name].build(params)
        for scale in scales:
            set_grads(params, 0, scale=scale)
            optimizer.step()
        return snapshot([params, optimizer.state_dict()])

    assert_same(run([math.inf, 1.0, math.nan, 2.0]), run([1.0, 2.0]))


def test_weights_are_what_their_masters_round_to(device):
    params = make_params(device, BF16, [(500,), (9, 5)])
    optimizer = LEAN_RECIPES["lean_adam_masters"].build(params)
    train(optimizer, params, [0, 1])
    masters = [master for group in optimizer.param_groups_master for master in group["params"]]
    assert {master.dtype for master in masters} == {F32}
    assert_same(snapshot(params), [master.to(BF16) for master in masters])


def test_adam_takes_eight_bytes_for_each_parameter(device):
    param = filled(1.0, device, 100)
    optimizer = LEAN_RECIPES["lean_adam_one_pass"].build([filled(1.0, device, 0), param])
    optimizer.step()
    assert sum(t.numel() * t.element_size() for t in (param, param.grad, *optimizer.state[param].values())) == 800 + 4


@both_kinds
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("saved, loaded", [(BF16, F32), (F32, BF16), (None, BF16), (BF16, None)], ids=name_of)
def test_a_checkpoint_loads_across_state_dtypes(device, name, dtype, saved, loaded):
    params = make_params(device, dtype)
    first, second = (LEAN_RECIPES[name].build(params, state_dtype=each) for each in (saved, loaded))
    train(first, params, [0, 1])
    second.load_state_dict(first.state_dict())
    wanted = loaded or (F32 if name == "lean_adam" else dtype)
    assert_same(state_tensors(second), [tensor.to(wanted) for tensor in state_tensors(first)])
    train(second, params, [2])
    assert {tensor.dtype for tensor in state_tensors(second)} == {wanted}
    assert name == "lean_sgd" or second.param_groups[0]["step"] == 3


@both_kinds
@needs_torch(2, 7)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_loads_float32_state_into_lean_state(name, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    model = torch.nn.ParameterList(make_params("cpu", shapes=[(5,), (3,)]))
    wide, lean = (LEAN_RECIPES[name].build(list(model), state_dtype=dtype) for dtype in (None, BF16))
    train(wide, model, [0])
    model.zero_grad()
    dcp.save(get_optimizer_state_dict(model, wide), checkpoint_id=tmp_path)
    saved = get_optimizer_state_dict(model, lean)
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=name == "lean_sgd"))
    set_optimizer_state_dict(model, lean, saved)
    assert_same(state_tensors(lean), [tensor.to(BF16) for tensor in state_tensors(wide)])


@both_kinds
def test_amp_keeps_state_lean_that_came_before_it(device, name):
    model = torch.nn.Linear(4, 4).to(device)
    params = list(model.parameters())
    optimizer = LEAN_RECIPES[name].build(params)
    train(optimizer, params, [0])
    saved = optimizer.state_dict()
    params[1].requires_grad_(False)
    optimizer.zero_grad(set_to_none=True)
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    for _ in range(2):
        with amp.scale_loss(params[0].float().sum() * 2**-10, optimizer) as loss:
            loss.backward()
        optimizer.step()
        assert {tensor.dtype for tensor in state_tensors(optimizer)} == {BF16}
        optimizer.load_state_dict(saved)


@both_kinds
@pytest.mark.parametrize("dtype", [F16, F64, torch.int8, "bfloat16"], ids=name_of)
def test_other_state_dtypes_are_refused(name, dtype):
    with pytest.raises(ValueError, match="state_dtype must be torch.bfloat16, torch.float32 or None"):
        LEAN_RECIPES[name].build(make_params("cpu"), state_dtype=dtype)
