"""The values that the optimizers produce."""

import pytest
import torch

from apex.optimizers import FusedAdam, FusedLAMB, FusedMixedPrecisionLamb, FusedNovoGrad, FusedSGD
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, name_of, snapshot
from support.optimizers import RECIPES, Model, make_params, set_grads, train

every_recipe = pytest.mark.parametrize("name", RECIPES)


@every_recipe
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_steps_follow_the_formula_while_gradients_come_and_go(device, name, dtype):
    params = make_params(device, dtype)
    optimizer, model = RECIPES[name].build(params), Model(RECIPES[name], params)
    for seed, absent in enumerate([(0,), (2,), (), (3,)]):
        set_grads(params, seed, absent)
        grads = snapshot([param.grad for param in params])
        model.step(params)
        optimizer.step()
        assert_same([param.grad for param in params], grads)
        for param, want in zip(params, model.weights):
            if dtype is F16 and name in ("sgd", "sgd_nesterov"):  # the step and the sum are rounded apart
                assert_rounded(param, want, F16, operations=1)
            else:
                assert_rounded(param, want)


@every_recipe
def test_mixed_dtypes_and_layouts_in_one_group(device, mixed_paths, name):
    params = make_params(device, F32, [(2, 3, 2, 2), (4, 6), (5,), (3,), (2,)])
    params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
    params[1].data = params[1].data[:, ::2]
    params[2].data, params[3].data = params[2].data.to(BF16), params[3].data.to(F64)
    optimizer, model = RECIPES[name].build(params), Model(RECIPES[name], params)
    for seed in range(2):
        set_grads(params, seed)
        model.step(params)
        optimizer.step()
    for param, want in zip(params, model.weights):
        assert_rounded(param, want, F32)


@every_recipe
def test_late_groups_late_parameters_and_empty_groups(device, name):
    first, second, third = make_params(device, F32, [(3,)] * 3)
    optimizer = type(RECIPES[name].build([first, second]))(
        [{"params": []}, {"params": [first]}], 0.1, **RECIPES[name].options
    )
    train(optimizer, [first], [0])
    optimizer.add_param_group({"params": [second]})
    optimizer.param_groups[1]["params"].append(third)
    before = snapshot([second, third])
    train(optimizer, [first, second, third], [1])
    assert not (second == before[0]).any() and not (third == before[1]).any()


@every_recipe
def test_a_step_without_gradients_changes_no_tensor(device, name):
    params = make_params(device)
    optimizer, before = RECIPES[name].build(params), snapshot(params)
    assert optimizer.step() is None
    assert_same(params, before)
    assert not optimizer.state


@every_recipe
def test_a_bad_tensor_in_a_later_group_is_named_before_anything_is_written(device, mixed_paths, name):
    params = make_params(device, F32, [(3,), (4,)])
    optimizer = RECIPES[name].build(params)
    train(optimizer, params, [0])
    key = next(iter(optimizer.state[params[1]]))
    optimizer.state[params[1]][key] = torch.zeros(5, device=device)
    before = snapshot([params, optimizer.state_dict()])
    with pytest.raises(RuntimeError, match=rf"state\['{key}'\] of param_groups\[1\]\['params'\]\[0\] has shape \(5,\)"):
        train(optimizer, params, [1])
    assert_same([params, optimizer.state_dict()], before)


@pytest.mark.parametrize("name", ["adamw", "lamb", "mixed_lamb", "novograd", "adagrad"])
def test_sparse_gradients_are_refused(name):
    params = make_params("cpu", F32, [(3,), (4,)])
    optimizer = RECIPES[name].build(params)
    set_grads(params, 0)
    params[1].grad = params[1].grad.to_sparse()
    with pytest.raises(AssertionError if name == "mixed_lamb" else RuntimeError, match="does not support sparse"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize("name", ["sgd", "sgd_nesterov", "sgd_one_pass"])
def test_sgd_takes_sparse_gradients(device, mixed_paths, name):
    params = make_params(device, F32, [(3, 2), (4,)])
    optimizer, model = RECIPES[name].build(params), Model(RECIPES[name], params)
    for seed in range(2):
        set_grads(params, seed)
        model.step(params)
        for param in params:
            param.grad = param.grad.to_sparse()
        optimizer.step()
    for param, want in zip(params, model.weights):
        assert_rounded(param, want)
        assert param.grad.is_sparse


def test_complex_parameters_are_refused():
    param = torch.ones(2, dtype=torch.complex64)
    param.grad = param.clone()
    with pytest.raises(RuntimeError, match=r"FusedAdam only support.*\['params'\]\[0\] is torch.complex64"):
        FusedAdam([param]).step()


def test_state_and_data_that_a_client_replaces_are_used(device):
    (param,) = params = make_params(device, F32, [(4,)])
    optimizer = FusedAdam(params, lr=1.0, betas=(0.5, 0.5), eps=0.0, bias_correction=False)
    train(optimizer, params, [0])
    param.data, param.grad = torch.full_like(param, 5.0), torch.zeros_like(param)
    optimizer.state[param] = {"exp_avg": torch.full_like(param, 6.0), "exp_avg_sq": torch.full_like(param, 8.0)}
    optimizer.step()
    assert param.tolist() == [3.5] * 4


def test_a_count_given_before_the_first_step_is_the_start(device):
    param = torch.ones(1, device=device)
    optimizer = FusedAdam([param], lr=0.1)
    optimizer.param_groups[0]["step"] = 1000
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert (optimizer.param_groups[0]["step"], round(param.item(), 4)) == (1001, 0.7485)


@pytest.mark.parametrize("options", [{}, {"capturable": True}])
def test_float16_parameters_keep_tiny_second_moments(device, options):
    param = torch.ones(2, dtype=F16, device=device)
    param.grad = torch.full_like(param, 2.0**-10)
    optimizer = FusedAdam([param], **options)
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].tolist() == pytest.approx([2.0**-20 / 1000] * 2)


def with_masters(kind, params, dtype):
    if kind is FusedMixedPrecisionLamb:
        return kind(params, lr=2.0**-14, weight_decay=0.0, reduced_precision_dtype=dtype)
    return kind(params, lr=2.0**-14, master_weights=True, **({"capturable": True} if kind is FusedAdam else {}))


master_keepers = pytest.mark.parametrize("kind", [FusedAdam, FusedSGD, FusedMixedPrecisionLamb])


@master_keepers
@pytest.mark.parametrize("dtype, steps", [(F16, 8), (BF16, 64)])
def test_masters_add_up_steps_too_small_for_the_parameter(device, kind, dtype, steps):
    param = torch.ones(1, dtype=dtype, device=device)
    optimizer = with_masters(kind, [param], dtype)
    param.grad = torch.ones_like(param)
    for _ in range(steps):
        optimizer.step()
    assert param.item() == 1 - steps * 2.0**-14


@master_keepers
@pytest.mark.parametrize("steps_before", [0, 1])
def test_weights_loaded_later_beat_the_masters(device, kind, steps_before):
    layer = torch.nn.Linear(2, 1, bias=False).to(device, BF16)
    optimizer = with_masters(kind, layer.parameters(), BF16)
    train(optimizer, [layer.weight], range(steps_before))
    layer.load_state_dict({"weight": torch.full((1, 2), 5.0)})
    train(optimizer, [layer.weight], [1])
    assert layer.weight.tolist() == [[5.0, 5.0]]


def test_mixed_lamb_honours_each_groups_rate_and_count(device):
    params = make_params(device, F32, [(2,), (2,)])
    optimizer = FusedMixedPrecisionLamb([{"params": params[:1]}, {"params": params[1:], "lr": 0.5, "step": 7}], step=2)
    assert optimizer.param_groups_full_precision == []
    train(optimizer, params, [0])
    assert [(group["lr"].item(), group["step"].tolist()) for group in optimizer.param_groups] == [
        (pytest.approx(1e-3), [3]),
        (0.5, [8]),
    ]
    assert optimizer.param_groups_full_precision == [{"params": [None]}] * 2


def test_lamb_leaves_gradients_whole_without_a_limit(device):
    param = torch.ones(4, device=device)
    param.grad = torch.full_like(param, 3.0)
    optimizer = FusedLAMB([param], max_grad_norm=0.0, betas=(0.5, 0.5))
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].tolist() == [1.5] * 4


def test_novograd_keeps_its_saved_layout(device):
    params = [torch.zeros(1, dtype=dtype, device=device) for dtype in (F32, F16, F32, BF16)]
    optimizer = FusedNovoGrad(params, betas=(0.9, 0.0))
    for present in ([2, 3], [0, 1]):
        for index, param in enumerate(params):
            param.grad = torch.full_like(param, index + 1.0) if index in present else None
        optimizer.step()
    assert [vector.tolist() for vector in optimizer.param_groups[0]["exp_avg_sq"]] == [[2, 4], [1, 3]]


def test_novograd_always_checks_its_norm_type():
    params = make_params("cpu")
    with pytest.raises(RuntimeError, match="only support l2/inf norm"):
        train(FusedNovoGrad(params, norm_type=1, init_zero=True), params, [0])


def test_sgd_divides_by_the_scale_that_amp_left(device):
    param = torch.ones(1, device=device)
    param.grad = torch.full_like(param, 8.0)
    optimizer = FusedSGD([param], lr=0.5)
    optimizer.most_recent_scale, optimizer.scale_set_by_backward = 16.0, True
    optimizer.step()
    assert (param.item(), optimizer.most_recent_scale, optimizer.scale_set_by_backward) == (0.75, 1.0, False)
