import copy

import pytest
import torch

from apex.contrib.openfold_triton.fused_adam_swa import AdamMathType, FusedAdamSWA
from support import formulas
from support.compare import BF16, F32, assert_rounded, assert_same, exact, snapshot
from support.old_optimizers import randoms

ADAM = dict(lr=0.1, betas=(0.8, 0.9), eps=0.05, weight_decay=0.2)


def three_lists(params):
    return (
        params,
        [p.detach().to(dtype, copy=True) for p, dtype in zip(params, [BF16, BF16, F32, BF16])],
        snapshot(params),
    )


def step(optimizer, seed, without=None, scale=None):
    torch.manual_seed(seed)
    optimizer.zero_grad()
    computed = optimizer.compute_param_groups[0]["params"]
    for index, (param, grad) in enumerate(zip(computed, randoms(computed[0].device, BF16))):
        if index != without:
            param.grad = grad.to(param.dtype)
    optimizer.step(grad_clip_scale=scale)
    return [param.grad for param in computed]


@pytest.mark.parametrize("mode, corrects", [(AdamMathType.PyTorchAdam, True), (AdamMathType.ApexAdamW, False)])
def test_the_update(device, mode, corrects):
    params, computed, averaged = three_lists(randoms(device))
    optimizer = FusedAdamSWA(params, computed, averaged, 0.75, bias_correction=corrects, adam_math_mode=mode, **ADAM)
    rule = dict(betas=(0.8, 0.9), eps=0.05, decay=0.2, decoupled=not corrects, bias_correction=corrects)
    rows, averages, counts = [(exact(p), 0, 0) for p in params], list(map(exact, params)), [0] * 4
    for seed, (without, scale) in enumerate([(None, 0.5), (1, 0.5), (None, torch.tensor(0.5, device=device))]):
        for index, grad in enumerate(step(optimizer, seed, without, scale)):
            if grad is not None:
                counts[index] += 1
                rows[index] = formulas.adam(exact(grad) / 2, *rows[index], 0.1, step=counts[index], **rule)
                averages[index] = 0.75 * averages[index] + 0.25 * rows[index][0] if seed else rows[index][0]
    for index, param in enumerate(params):
        assert_rounded(param, rows[index][0])
        assert_rounded(averaged[index], averages[index])
        assert_same(computed[index], param.to(computed[index].dtype))
    assert (optimizer.param_groups[0]["step"], optimizer.swa_param_groups[0]["n_averaged"]) == (3, 3)


@pytest.mark.parametrize("from_apex", [False, True])
def test_a_resumed_run_keeps_its_average(from_apex):
    first = FusedAdamSWA(*three_lists(randoms("cpu")), 0.75, **ADAM)
    step(first, 0)
    second = copy.deepcopy(first)
    saved = {key: value for key, value in snapshot(first.state_dict()).items() if key != "n_averaged" or not from_apex}
    second.swa_param_groups[0]["n_averaged"] = 0
    second.state.clear()
    second.load_state_dict(saved)
    for each in (first, second):
        step(each, 1)
    assert_same([second.swa_param_groups, second.state_dict()], [first.swa_param_groups, first.state_dict()])


@pytest.mark.parametrize("kind, steps", [(torch.optim.Adam, 0), (torch.optim.Adam, 2), (torch.optim.AdamW, 2)])
def test_it_goes_on_from_torchs_optimizer(kind, steps):
    params = randoms("cpu")
    adam = kind(params, **ADAM)
    for _ in range(steps):
        for param, grad in list(zip(params, randoms("cpu")))[1:]:
            param.grad = grad
        adam.step()
    ours = FusedAdamSWA.from_optim(adam, *three_lists(snapshot(params)), 0.75)
    for param, grad in zip(params, step(ours, 0)):
        param.grad = grad.float()
    adam.step()
    for got, average, want in zip(ours.param_groups[0]["params"], ours.swa_param_groups[0]["params"], params):
        assert_rounded(got, exact(want))
        assert_same(average, got)


def test_bad_arguments():
    params, computed, averaged = three_lists(randoms("cpu"))
    for lists, message in [
        ((params, computed[:3], averaged), "4, 3 and 4"),
        ((params, computed[::-1], averaged), "one shape"),
        ((params, computed, computed), "one dtype"),
        (([params[0].t()],) * 3, "contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            FusedAdamSWA(*lists, 0.9)
    with pytest.raises(ValueError, match="AdamMathType"):
        FusedAdamSWA(params, computed, averaged, 0.9, adam_math_mode=2)
    with pytest.raises(NotImplementedError, match="amsgrad"):
        FusedAdamSWA.from_optim(torch.optim.Adam(params, amsgrad=True), params, computed, averaged, 0.9)
