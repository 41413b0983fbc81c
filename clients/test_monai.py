"""MONAI's DiNTS templates clip with Apex's function in place of torch's."""

import pytest
import torch
from baseline import assert_close
from monai.data import MetaTensor
from monai.networks.nets import DiNTS, TopologySearch
from monai.networks.utils import has_nvfuser_instance_norm
from torch.testing._internal.logging_tensor import LoggingTensor

from apex.contrib.clip_grad import clip_grad_norm_


def searched():
    torch.manual_seed(0)
    space = TopologySearch(channel_mul=0.25, num_blocks=2, num_depths=2, use_downsample=True, device="cpu")
    model = DiNTS(space, in_channels=1, num_classes=2, use_downsample=True)
    output = model(MetaTensor(torch.randn(2, 1, 16, 16, 16)))
    assert isinstance(output, MetaTensor)
    (output - 3).square().sum().backward()
    return model


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "without storage"])
@pytest.mark.parametrize(
    "choose", [DiNTS.parameters, lambda model: [model.dints_space.log_alpha_a]], ids=["generator", "one-item list"]
)
def test_clipping_equals_torchs(choose, wrapped):
    model, twin = searched(), searched()
    for param in model.parameters():
        if wrapped and param.grad is not None:
            param.grad = LoggingTensor(param.grad)

    def unwrapped(value):
        return value.elem if isinstance(value, LoggingTensor) else value

    norm, wanted = clip_grad_norm_(choose(model), 0.5), torch.nn.utils.clip_grad_norm_(choose(twin), 0.5)
    assert wanted > 0.5
    assert_close(unwrapped(norm), wanted)
    assert_close([unwrapped(param.grad) for param in model.parameters()], [param.grad for param in twin.parameters()])


def test_it_finds_no_nvfuser_norm():
    assert not has_nvfuser_instance_norm()
