"""The `--fp16` recipe of pytorch-pretrained-bert's run_classifier.py and run_squad.py."""

import copy

import pytest
import torch
from baseline import assert_close
from pytorch_pretrained_bert.modeling import BertConfig, BertForSequenceClassification, BertLayerNorm
from pytorch_pretrained_bert.optimization import WarmupLinearSchedule

from apex.normalization import FusedLayerNorm
from apex.optimizers import FP16_Optimizer, FusedAdam

STEPS, RATE = 12, 2e-3
NO_DECAY = ("bias", "LayerNorm.bias", "LayerNorm.weight")


def in_groups(model):
    named = [(any(part in name for part in NO_DECAY), param) for name, param in model.named_parameters()]
    return [
        {
            "params": [param for is_spared, param in named if is_spared is spared],
            "weight_decay": 0.0 if spared else 0.01,
        }
        for spared in (False, True)
    ]


def old_adam_step(groups, grads, moments, rate):
    """In float64: each group is clipped by its own norm, and nothing is corrected for bias."""
    for group, group_grads in zip(groups, grads):
        clip = max(1, float(torch.cat([grad.flatten() for grad in group_grads]).norm()) + 1e-6)
        for param, grad in zip(group["params"], group_grads):
            m, v = moments.get(param, (0, 0))
            m, v = moments[param] = 0.9 * m + 0.1 * grad / clip, 0.999 * v + 0.001 * (grad / clip) ** 2
            param.data -= rate * (m / (v.sqrt() + 1e-8) + group["weight_decay"] * param.data)


@pytest.mark.parametrize("scaling", [dict(dynamic_loss_scale=True), dict(static_loss_scale=128)], ids=str)
def test_the_fp16_recipe(scaling):
    assert BertLayerNorm is FusedLayerNorm
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = BertConfig(50, 32, 2, 2, 64, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    model = BertForSequenceClassification(config, num_labels=2).half().to(device)
    ids, labels = torch.randint(50, (8, 6), device=device), torch.arange(8, device=device) % 2
    groups, moments = in_groups(copy.deepcopy(model).double()), {}

    optimizer = FusedAdam(in_groups(model), lr=RATE, bias_correction=False, max_grad_norm=1.0)
    optimizer = FP16_Optimizer(optimizer, **scaling)
    warmup, losses = WarmupLinearSchedule(warmup=0.1, t_total=STEPS), []
    for step in range(STEPS):
        for half in (slice(4), slice(4, None)):
            loss = model(ids[half], labels=labels[half])
            optimizer.backward(loss * 4)  # large enough to overflow the first dynamic scale, and to be clipped
        losses.append(loss.item())
        for group in optimizer.param_groups:
            group["lr"] = RATE * warmup.get_lr(step)
        grads = [[param.grad.double() / optimizer.cur_scale for param in group] for group in optimizer.fp16_groups]
        if all(grad.isfinite().all() for group in grads for grad in group):
            old_adam_step(groups, grads, moments, RATE * warmup.get_lr(step))
        optimizer.step()
        optimizer.zero_grad()

    wanted = [torch.cat([param.detach().flatten() for param in group["params"]]).float() for group in groups]
    assert_close([master.detach() for master in optimizer.fp32_groups_flat], wanted, 1e-6)
    assert losses[-1] < 0.8 * losses[0] and optimizer.cur_scale < 2**16
