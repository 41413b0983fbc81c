"""MONAI's DiNTS templates clip with Apex's function in place of torch's. Its 3-D networks can use Apex's norm."""

import pytest
import torch
from baseline import assert_close, gradients, with_and_without_apogee
from monai.data import MetaTensor
from monai.networks.nets import DiNTS, DynUNet, TopologySearch
from monai.networks.utils import has_nvfuser_instance_norm
from torch.testing._internal.logging_tensor import LoggingTensor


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
    from apex.contrib.clip_grad import clip_grad_norm_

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


def segment(layout):
    model = DynUNet(3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], [4, 8, 8], norm_name=("instance_nvfuser", {"affine": True}))
    x = torch.randn(2, 1, 8, 8, 8)
    y = model.to(memory_format=getattr(torch, layout))(MetaTensor(x))
    assert isinstance(y, MetaTensor)
    (y - 1).square().mean().backward()
    scripted = torch.jit.script(model.input_block)(x).detach()
    numbers = [y.detach().as_tensor(), gradients(model), dict(model.state_dict()), scripted]
    return (has_nvfuser_instance_norm(), type(model.input_block.norm1).__name__), numbers


@pytest.mark.parametrize("layout, tolerance", [("contiguous_format", 0.0), ("channels_last_3d", 1e-5)])
def test_instance_nvfuser_changes_no_result(layout, tolerance):
    (found, numbers), (own_found, own_numbers) = with_and_without_apogee(segment, layout)
    assert (found, own_found) == ((True, "InstanceNorm3dNVFuser"), (False, "InstanceNorm3d"))
    assert_close(numbers, own_numbers, tolerance)
