"""Format 2."""

import pytest
import torch

from support.compare import BF16, F16, F32, assert_same, snapshot
from support.machine import needs_torch
from support.ranks import SOME_GROUPS, on_ranks
from support.zero import KEYS, REMAINDERS, SHAPES, build, make_params, nearest_bfloat16, through_a_file, train


def written_by_hand():
    generator = torch.Generator().manual_seed(1)
    state = {i: {key: torch.rand(shape, generator=generator) for key in KEYS} for i, shape in enumerate(SHAPES)}
    group = dict(lr=0.25, bias_correction=True, betas=(0.5, 0.75), eps=1e-6, weight_decay=0.5)
    groups = [dict(group, params=indices) for indices in ([0, 1], [], [2, 3, 4, 5])]
    return {"state": {"step": 9, **state}, "param_groups": groups, "format": 2}


@on_ranks(*SOME_GROUPS)
def test_apex_layout_in_and_out(device):
    params, saved = make_params(device), written_by_hand()
    optimizer = build(params)
    fresh = optimizer.state_dict()["state"]
    assert_same([fresh[index]["param"] for index in range(6)], params)
    assert fresh["step"] == 0 and fresh[4]["param"].is_contiguous() and fresh[4]["param"].device.type == "cpu"
    optimizer.load_state_dict(saved)
    assert_same([saved, params], [written_by_hand(), make_params(device)])
    assert_same(through_a_file(optimizer.state_dict()), saved)
    train(optimizer, [0])


@on_ranks(*SOME_GROUPS)
def test_the_loader_may_have_other_options(device):
    saved = written_by_hand()
    params = make_params(device, BF16)
    optimizer = build(params, bucket_cap_mb=0.003, **REMAINDERS)
    optimizer.init_params(params[::-1])
    optimizer.load_state_dict({key: value for key, value in saved.items() if key != "format"})
    with torch.no_grad():
        for index, param in enumerate(params):
            param.copy_(nearest_bfloat16(saved["state"][index]["param"], param))
    assert_same(optimizer.state_dict(), saved)

    optimizer = build(make_params(device), capturable=True)
    rate, count = optimizer.param_groups[0]["lr"], optimizer.state["step"]
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] is rate and optimizer.state["step"] is count
    assert (rate.item(), count.tolist(), count.dtype) == (0.25, [9], torch.int32)
    plain = build(make_params(device))
    plain.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (type(plain.state["step"]), type(plain.param_groups[0]["lr"])) == (int, float)
    assert_same(plain.state_dict(), saved)

    scaled = build(make_params(device), dtype=F16, with_scaled_states=True)
    saved["state"][1]["exp_avg_sq"] = tiny = (1 + saved["state"][1]["exp_avg_sq"]) * 1e-20
    scaled.load_state_dict(saved)
    back = scaled.state_dict()["state"][1]["exp_avg_sq"]
    assert float((back / tiny - 1).abs().max()) <= torch.finfo(F16).eps / 2 + 4 * torch.finfo(F32).eps


@on_ranks(*SOME_GROUPS)
def test_a_misfit_changes_nothing(device):
    params = make_params(device)
    optimizer = build(params)
    train(optimizer, [0])
    before = snapshot([params, optimizer.state_dict()])
    torch_adam = torch.optim.AdamW([dict(params=group["params"]) for group in optimizer.param_groups]).state_dict()
    for message, spoil in [
        (r"has shape \(8, 8\)", lambda saved: saved["state"][5].update(exp_avg_sq=torch.ones(8, 8))),
        ("is missing", lambda saved: saved["state"][5].pop("param")),
        ("number of parameter groups", lambda saved: saved["param_groups"].pop()),
        ("size of the optimizer's group", lambda saved: saved["param_groups"][2]["params"].pop()),
        ("another kind", lambda saved: saved.update(torch_adam)),
        ("no checkpoint format 3", lambda saved: saved.update(format=3)),
        ("under NVIDIA Apex", lambda saved: saved.update(format=1)),
        ("under NVIDIA Apex", lambda saved: (saved.pop("format"), saved["state"].update(buckets=[]))),
    ]:
        saved = written_by_hand()
        spoil(saved)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    with pytest.raises(NotImplementedError, match="state_dict_format=2"):
        optimizer.state_dict(state_dict_format=1)
    with pytest.raises(ValueError, match="format 0"):
        optimizer.state_dict(state_dict_format=0)
    assert_same(snapshot([params, optimizer.state_dict()]), before)


@needs_torch(2, 4)
@on_ranks(*SOME_GROUPS)
def test_torchs_distributed_checkpoints(device, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def trained(seeds):
        params = make_params(device, BF16, [(7,), (13, 31), (5,)])
        optimizer = build(params)
        train(optimizer, seeds)
        params[2].requires_grad_(False)
        return torch.nn.ParameterList(params), optimizer

    first, second = trained([0, 1]), trained([2])
    checkpoint.save(dict(zip("mo", get_state_dict(*first))), checkpoint_id=tmp_path)
    saved = dict(zip("mo", get_state_dict(*second)))
    checkpoint.load(saved, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    got, want = (optimizer.state_dict()["state"] for _, optimizer in (second, first))
    assert_same([got[key] for key in ("step", 0, 1)], [want[key] for key in ("step", 0, 1)])
    assert_same(got[2]["param"].to(BF16), first[0][2].detach())  # torch passes on no state of a frozen parameter
