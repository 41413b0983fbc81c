"""The optimizers that are handed their gradients, and their extensions, against the formulas in float64."""

import copy

import pytest
import torch

import fused_adam_cuda
import fused_lamb_cuda
from apex import amp
from apex.contrib.optimizers import FusedAdam, FusedLAMB
from apex.contrib.optimizers.fused_sgd import FusedSGD
from support import formulas
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, snapshot
from support.old_optimizers import SHAPES, OldAdam, old_adam, randoms

ADAM = dict(lr=0.1, betas=(0.8, 0.9), eps=0.05, weight_decay=0.2)


def in_groups(items, *options):
    return [{"params": part, **own} for part, own in zip((items[:2], items[2:]), options or ({}, {}))]


@pytest.mark.parametrize(
    "dtype, half, options",
    [(F32, F16, {}), (F32, F16, dict(eps_inside_sqrt=True)), (F64, F64, dict(bias_correction=False))],
    ids=["plain", "inside", "uncorrected"],
)
def test_adam_unscales_clips_each_group_and_counts_for_each_parameter(device, dtype, half, options):
    params, outputs = randoms(device, dtype), randoms(device, half)
    optimizer = FusedAdam(in_groups(params, {}, {"max_grad_norm": 2.0}), max_grad_norm=0.5, **ADAM, **options)
    reference = OldAdam([params[:2], params[2:]], [0.5, 2.0], **ADAM, **options)
    for step in range(3):
        grads = randoms(device, half, 64)
        grads[1] = grads[1] if step else None
        norms = [formulas.total_norm([exact(g) for g in part if g is not None]) for part in (grads[:2], grads[2:])]
        given = [None, list(map(float, norms)), [norm.to(device) for norm in norms]][step]
        optimizer.step(None, [grads[:2], grads[2:]], iter(outputs), 64.0, given)
        reference.step([grads[:2], grads[2:]], 64.0)
    for param, output, (weight, exp_avg, exp_avg_sq) in zip(params, outputs, reference.rows):
        state = optimizer.state[param]
        for got, want in zip((param, state["exp_avg"], state["exp_avg_sq"]), (weight, exp_avg, exp_avg_sq)):
            assert_rounded(got, want)
        assert_same(output, param.to(half))
    assert [(type(each["step"]), each["step"]) for each in map(optimizer.state.get, params)] == [
        (int, count) for count in (3, 2, 3, 3)
    ]


def test_adam_reads_dot_grad_and_resumes_a_bfloat16_run_exactly():
    def stepped(optimizer, seed):
        torch.manual_seed(seed)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape).to(BF16)
        assert optimizer.step(lambda: 7) == 7
        return optimizer.param_groups[0]["params"], optimizer.state_dict()

    first = FusedAdam(randoms("cpu", BF16), eps_inside_sqrt=True, **ADAM)
    params, saved = stepped(first, 1)
    second, twin = FusedAdam(snapshot(params), eps_inside_sqrt=True), copy.deepcopy(first)
    second.load_state_dict(saved)
    wanted = stepped(first, 2)
    assert wanted[1]["state"][0]["exp_avg"].dtype is F32
    assert_same([stepped(second, 2), stepped(twin, 2)], [wanted, wanted])


@pytest.mark.parametrize(
    "spoil, error, message",
    [
        (lambda g: dict(grads=g[:2]), ValueError, r"2 entries.*\[2, 2\]"),
        (lambda g: dict(grads=[g[:1], g[1:]]), ValueError, r"lengths \[2, 2\]"),
        (lambda g: dict(grads=g, grad_norms=[1.0]), ValueError, "1 entries for 2 groups"),
        (lambda g: dict(grads=[*g[:3], g[0]]), RuntimeError, "gradient of parameter 1 of group 1"),
        (lambda g: dict(grads=[*g[:3], g[3].to_sparse()]), RuntimeError, "must be dense"),
        (lambda g: dict(grads=g, output_params=snapshot([*g[:3], g[0]])), RuntimeError, "output of parameter 1"),
    ],
)
def test_a_bad_call_writes_nothing(spoil, error, message):
    params = randoms("cpu")
    optimizer, before = FusedAdam(in_groups(params)), snapshot(params)
    with pytest.raises(error, match=message):
        optimizer.step(**spoil(randoms("cpu")))
    assert_same([params, dict(optimizer.state)], [before, {}])


def test_adam_works_under_amp_and_sgd_says_that_it_does_not():
    model = torch.nn.Linear(2, 1, bias=False)
    reference = OldAdam([[model.weight]], [0], **ADAM)
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters(), **ADAM), opt_level="O0", loss_scale=8.0)
    with amp.scale_loss(model(torch.ones(1, 2)).sum(), optimizer) as loss:
        loss.backward()
    optimizer.step()
    reference.step([[torch.ones(1, 2)]], 1.0)
    assert_rounded(model.weight, reference.rows[0][0])
    with pytest.raises(RuntimeError, match="needs grads and output_params"):
        FusedSGD(model.parameters(), 0.1).step()
    _, optimizer = amp.initialize(model, FusedSGD(model.parameters(), 0.1), opt_level="O0")
    with pytest.raises(RuntimeError, match="under amp"):
        optimizer.step(grads=[model.weight.grad], output_params=[model.weight])


@pytest.mark.parametrize("options", [dict(dampening=0.3), dict(nesterov=True, wd_after_momentum=True)], ids=str)
def test_sgd_starts_each_buffer_on_its_own(device, options):
    params, outputs = randoms(device), randoms(device, F16)
    optimizer = FusedSGD(in_groups(params), 0.1, 0.9, weight_decay=0.2, **options)
    rows = [(exact(param), None) for param in params]
    rule = dict(lr=0.1, momentum=0.9, dampening=options.get("dampening", 0), decay=0.2)
    rule.update(nesterov="nesterov" in options, decay_after="nesterov" in options)
    for step in range(3):
        grads = [None if (step, index) == (0, 1) else g for index, g in enumerate(randoms(device, F16, 8))]
        optimizer.step(grads=grads, output_params=outputs, scale=8.0)
        rows = [
            r if g is None else formulas.sgd(exact(g) / 8, *r, first=r[1] is None, **rule) for g, r in zip(grads, rows)
        ]
    buffers, is_new = optimizer.get_momentums(params)
    assert not is_new
    for param, output, buffer, row in zip(params, outputs, buffers, rows):
        assert_rounded(param, row[0])
        assert_rounded(buffer, row[1])
        assert_same(output, param.half())


def test_lamb_and_its_extension(device):
    params, grads = randoms(device), randoms(device)
    norm, zeros = float(formulas.total_norm(list(map(exact, grads)))), [randoms(device, F32, 0) for _ in range(2)]
    rule = dict(betas=(0.8, 0.9), eps=0.05, step=1, decay=0.2, decoupled=True)
    wanted = [formulas.lamb(exact(g) / norm, exact(p), 0, 0, 0.1, **rule)[0] for g, p in zip(grads, params)]
    twins, flag = snapshot(params), torch.zeros(1, dtype=torch.int32, device=device)
    fused_lamb_cuda.lamb(2048, flag, [grads, twins, *zeros], 0.1, 0.8, 0.9, 0.05, 1, 1, 0.2, 1, 1, norm, 1.0)
    for param, grad in zip(params, grads):
        param.grad = grad
    FusedLAMB(params, **ADAM).step()
    for got, want in zip(params + twins, wanted * 2):
        assert_rounded(got, want)


@pytest.mark.parametrize("copy_of", [lambda p: p.half(), lambda p: p.data, lambda p: torch.tensor([])])
def test_the_extension_as_fairseq_calls_it(device, copy_of):
    (p, *_), (m, *_), (v, *_), (g, *_) = randoms(device), randoms(device), randoms(device), randoms(device, F16, 4)
    p_copy, v = copy_of(p), v.abs()
    wanted = old_adam(exact(g) / 4, *map(exact, (p, m, v)), step=3, **ADAM)
    fused_adam_cuda.adam(p, p_copy, m, v, g, 0.1, 0.8, 0.9, 0.05, torch.tensor(4.0, device=device), 3, 1, 1, 0.2)
    for got, want in zip((p, m, v), wanted):
        assert_rounded(got, want)
    assert_same(p_copy, copy_of(p))


@pytest.mark.parametrize("depth", [4, 5])
def test_the_extension_on_lists(device, depth):
    lists = [
        randoms(device),
        randoms(device),
        [v.abs() for v in randoms(device)],
        *[randoms(device, F16) for _ in "gc"],
    ]
    options = dict(ADAM, step=2, eps_inside_sqrt=True)
    wanted = [old_adam(exact(g) / 2, exact(p), exact(m), exact(v), **options) for p, m, v, g, _ in zip(*lists)]
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    fused_adam_cuda.adam_mt(2048, flag, lists[:depth], 0.1, 0.8, 0.9, 0.05, 2.0, 2, 0, 1, 0.2)
    for index in range(len(SHAPES)):
        for column in range(3):
            assert_rounded(lists[column][index], wanted[index][column])
        assert torch.equal(lists[4][index], lists[0][index].half()) is (depth == 5)
