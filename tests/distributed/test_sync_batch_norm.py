"""SyncBatchNorm against torch's batch norm on the joined batch, in float64."""

import copy
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune

import syncbn
from apex import parallel
from apex.parallel import SyncBatchNorm, optimized_sync_batchnorm_kernel, sync_batchnorm_kernel
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of, snapshot
from support.machine import HAS_GPU
from support.ranks import SHARED_GPU, on_ranks
from support.replicas import PLACES, flat_weights, recorded_collectives

CHANNELS = 3
DEVICES = ["cpu", *(["cuda"] if HAS_GPU else [])]
OPTIONS = [{}, dict(momentum=None), dict(affine=False, eps=0.1), dict(track_running_stats=False)]


def layers(device, dtype, channel_last=False, fuse_relu=False, process_group=None, **options):
    ours = SyncBatchNorm(
        CHANNELS, **options, process_group=process_group, channel_last=channel_last, fuse_relu=fuse_relu
    )
    for param in ours.parameters():
        nn.init.uniform_(param, 0.5, 1.5)
    reference = nn.BatchNorm1d(CHANNELS, **options).double()
    reference.load_state_dict(ours.to(device, dtype).state_dict())
    return ours, reference


def assert_gradient(got, want, x, channel_last):
    """On a GPU, ATen's channels-first kernels round the partial sums of the backward to the input's dtype."""
    last_in_memory = channel_last and x.flatten(0, -2).stride(1) == 1
    if x.is_cuda and x.element_size() == 2 and not last_in_memory:
        typical_sum = (x.numel() / CHANNELS) ** 0.5 if want.dim() == 1 else 0  # the whole may cancel to less
        largest = float(want.abs().max()) if want.numel() else 0
        assert_rounded(got, want, x.dtype, operations=2 * max(1, typical_sum / max(largest, 1)))
    else:
        assert_rounded(got, want, F64 if x.dtype is F64 else F32, operations=64)


def compare_one_pass(ours, reference, sizes, rank, rest, dtype, device, with_z=False, arrange=lambda x: x):
    """`sizes` are the batch sizes of the ranks. The parameters' gradients are those of this rank's rows."""
    x, z, grad = (torch.randn(3, sum(sizes), CHANNELS, *rest) + 0.5).to(dtype)
    mine = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def local(tensor):
        return tensor[mine].movedim(1, -1) if ours.channel_last else tensor[mine]

    inputs = [arrange(local(tensor).to(device)).requires_grad_() for tensor in (x, z)[: 1 + with_z]]
    got = ours(*inputs)
    given = local(grad).to(device).clone()
    got_grads = torch.autograd.grad(got, [*inputs, *ours.parameters()], given)
    assert_same(given, local(grad))

    wide = [exact(tensor).requires_grad_() for tensor in (x, z)[: 1 + with_z]]
    want = reference(wide[0].reshape(len(x), CHANNELS, -1)).view(x.shape) + (wide[1] if with_z else 0)
    want = want.relu() if ours.fuse_relu else want
    input_grads = torch.autograd.grad(want, wide, exact(grad), retain_graph=True)
    params = list(reference.parameters())
    param_grads = torch.autograd.grad(want[mine], params, exact(grad)[mine]) if params else ()

    assert got.dtype == dtype
    for result, wanted in zip(got_grads, [*map(local, input_grads), *param_grads]):
        assert_gradient(result, wanted, inputs[0], ours.channel_last)
    for result, wanted in zip([got, *ours.buffers()], [local(want.detach()), *reference.buffers()]):
        if result.is_floating_point():
            assert_rounded(result, wanted, F64 if dtype is F64 else F32, operations=64)
        else:
            assert_same(result, wanted)
    return got


def compare_all_modes(sizes, rank, device, **group):
    for options, rest, last in itertools.product(OPTIONS, [(), (4,), (2, 3), (2, 1, 3)], (False, True)):
        extras = len(rest) % 2 == 0
        ours, reference = layers(device, F64, last, extras, **group, **options)
        for training in (True, True, False):
            if not (training or ours.track_running_stats):  # each rank evaluates on its own batch
                with torch.random.fork_rng([]):
                    compare_one_pass(ours.eval(), reference.eval(), [3 + rank], 0, rest, F64, device, extras)
                continue
            compare_one_pass(ours.train(training), reference.train(training), sizes, rank, rest, F64, device, extras)


def compare_all_dtypes(sizes, rank, device):
    for dtype, weights, last in itertools.product((F16, BF16, F32), (F32, None), (False, True)):
        ours, reference = layers(device, weights or dtype, last)
        compare_one_pass(ours, reference, sizes, rank, (4, 5), dtype, device)
        reference.load_state_dict(ours.state_dict())
        compare_one_pass(ours.eval(), reference.eval(), sizes, rank, (4, 5), dtype, device)
    got = compare_one_pass(
        *layers(device, F32), sizes, rank, (4, 5), F32, device, False, lambda x: x.to(memory_format=torch.channels_last)
    )
    assert got.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("where", DEVICES)
def test_without_a_group_it_is_batch_norm(where):
    compare_all_modes([6], 0, where)
    compare_all_dtypes([6], 0, where)


def splits():
    """Batch sizes for the ranks: uneven ones, and some with empty batches."""
    size = dist.get_world_size()
    return [5, 1, 3, 2][:size], [0, 6, 0, 1][:size] if size > 1 else [6]


@on_ranks(*PLACES)
def test_every_mode_on_the_joined_batch(device):
    compare_all_modes(splits()[1 - dist.get_world_size() % 2], dist.get_rank(), device)


@on_ranks(*PLACES)
def test_every_dtype_on_the_joined_batch(device):
    compare_all_dtypes(splits()[dist.get_world_size() % 2], dist.get_rank(), device)


@on_ranks(*PLACES)
def test_the_smallest_batches(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    layer = SyncBatchNorm(1, eps=0.0, momentum=1.0).to(device)
    before = snapshot(layer.state_dict())
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(int(rank == 0), 1, device=device))
    assert_same(layer.state_dict(), before)
    if size > 1:
        layer(torch.ones(0, 1, device=device, requires_grad=True)).sum().backward()
        assert (layer.running_mean.item(), layer.running_var.item(), layer.weight.grad.item()) == (0, 1, 0)
        y = layer(torch.tensor([[1.0], [3.0]], device=device)[rank : rank + 1])
        assert y.flatten().tolist() == [-1, 1][rank : rank + 1]
        assert (layer.running_mean.item(), layer.running_var.item()) == (2, 2)


@on_ranks(3, SHARED_GPU)
def test_a_large_mean_keeps_its_small_variance(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    x = 1000 + torch.randn(size, 50, CHANNELS) / 10
    layer = SyncBatchNorm(CHANNELS, momentum=1.0).to(device)
    layer(x[rank].to(device))
    # Each rank's mean is known to 1e-4. Sums of squares would leave no digit at all.
    assert (exact(layer.running_var) / exact(x).flatten(0, 1).var(0) - 1).abs().max() < 1e-3


@on_ranks(2, SHARED_GPU)
def test_one_collective_each_way_and_none_in_eval_mode(device):
    layer, x = SyncBatchNorm(CHANNELS).to(device), torch.randn(4, CHANNELS, device=device, requires_grad=True)
    with recorded_collectives() as record:
        layer(x).sum().backward()
        layer.eval()(x).sum().backward()
        SyncBatchNorm(CHANNELS, track_running_stats=False).to(device).eval()(x).sum().backward()
    assert [name for name, *_ in record] == ["all_gather", "all_reduce"]


@on_ranks(*PLACES)
def test_training_ends_on_the_weights_of_one_process(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    reference = nn.Sequential(nn.Linear(4, CHANNELS), nn.BatchNorm1d(CHANNELS), nn.ReLU(True), nn.Linear(CHANNELS, 1))
    ours = parallel.convert_syncbn_model(copy.deepcopy(reference.double())).to(device)
    batches = torch.randn(4, 12, 4, dtype=F64)
    for model, rows in [
        (parallel.DistributedDataParallel(ours, 1), batches[:, rank::size].to(device)),
        (reference, batches),
    ]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for x in rows:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert_rounded(flat_weights(ours), flat_weights(reference), operations=256)


@on_ranks(*PLACES)
def test_given_statistics(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    x, grad = torch.randn(2, 4 * size, CHANNELS, 5, dtype=F64)
    (ours, reference), mine = layers(device, F64), slice(4 * rank, 4 * rank + 4)
    local, statistics = x[mine].to(device).clone().requires_grad_(), (x.mean((0, 2)), x.var((0, 2), unbiased=False))
    got = sync_batchnorm_kernel.SyncBatchnormFunction.apply(
        local, ours.weight, ours.bias, *(each.to(device) for each in statistics), ours.eps, None, size
    )
    got.backward(grad[mine].to(device))
    want = reference(x.requires_grad_())
    want.backward(grad)
    assert_rounded(got, want.detach()[mine])
    assert_rounded(local.grad, x.grad[mine])


@on_ranks(4)
def test_groups_share_statistics_among_their_own_ranks(device):
    with pytest.raises(AssertionError, match="must divide"):
        parallel.create_syncbn_process_group(3)
    rank, group = dist.get_rank(), parallel.create_syncbn_process_group(2)
    torch.manual_seed(rank // 2)
    ours, reference = layers(device, F64, process_group=group)
    assert copy.deepcopy(ours).process_group is copy.copy(ours).process_group is group
    saved = pickle.dumps(ours)
    for layer in (pickle.loads(pickle.dumps(pickle.loads(saved))), ours):
        compare_one_pass(layer, copy.deepcopy(reference), [2, 3], rank % 2, (4,), F64, device)

    everyones = [None] * 4
    dist.all_gather_object(everyones, saved)
    foreign, x = pickle.loads(everyones[3 - rank]), torch.ones(2, CHANNELS, dtype=F64)
    foreign.eval()(x)
    with pytest.raises(RuntimeError, match="saved with a process group of the ranks"):
        foreign.train()(x)
    assert pickle.loads(pickle.dumps(SyncBatchNorm(1, process_group=dist.group.WORLD))).process_group is None


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("last", [False, True])
def test_the_extensions_steps_compose_to_batch_norm(where, dtype, last):
    def step(name):
        return getattr(syncbn, name + "_c_last" * last)

    def given(tensor):
        return (tensor.movedim(1, -1).contiguous() if last else tensor).to(where)

    x, grad = torch.randn(2, 7, CHANNELS, 4, 5).to(dtype)
    ours, reference = layers(where, F64 if dtype is F64 else F32, momentum=1.0)
    wide = exact(x).flatten(2).requires_grad_()
    want = reference(wide).view(x.shape)
    want.backward(exact(grad))

    counts = torch.tensor([40, 100], dtype=torch.int32, device=where)
    means, variances = zip(*(step("welford_mean_var")(given(part)) for part in x.split([2, 5])))
    mean, variance, inv_std = syncbn.welford_parallel(torch.stack(means), torch.stack(variances), counts, ours.eps)
    operands = (mean, inv_std, ours.weight)
    if last:
        y = syncbn.batchnorm_forward_c_last(given(x), None, *operands, ours.bias, False)
        masked = syncbn.relu_bw_c_last(given(grad), given(x), -y.abs() * 2 * (given(grad) > 0), *operands, ours.bias)
        assert_same(masked, given(grad) * ((y > 0) & (given(grad) <= 0)))
    else:
        y = syncbn.batchnorm_forward(given(x), *operands, ours.bias)
    *sums, weight_grad, bias_grad = step("reduce_bn")(given(grad), given(x), *operands)
    x_grad = step("batchnorm_backward")(given(grad), given(x), *operands, *sums, counts)
    for result, wanted in zip([mean, variance, y], [reference.running_mean, reference.running_var, given(want)]):
        assert_rounded(result, exact(wanted), operations=64)
    gradients = [given(wide.grad.view(x.shape)), reference.weight.grad, reference.bias.grad]
    for result, wanted in zip([x_grad, weight_grad, bias_grad], gradients):
        assert_gradient(result, exact(wanted), given(x), last)


def test_the_function_updates_or_uses_the_running_statistics():
    x, mean, variance = torch.tensor([[1.0], [3.0]]), torch.zeros(1), torch.ones(1)
    apply = optimized_sync_batchnorm_kernel.SyncBatchnormFunction.apply
    assert apply(x, None, None, None, mean, variance, 3.0).tolist() == [[-0.5], [0.5]]
    assert (mean.item(), variance.item()) == (2, 2)
    assert apply(x + 3, x, None, None, mean, variance, 2.0, False).tolist() == [[2], [5]]


def test_conversion_keeps_tensors_flags_and_sharing():
    shared, instance = nn.BatchNorm2d(3, eps=0.1, momentum=None).double().eval(), nn.InstanceNorm2d(3)
    shared.bias.requires_grad_(False)
    model = nn.Sequential(shared, nn.Sequential(instance, shared), shared, nn.BatchNorm1d(3, 1e-5, 0.1, False, False))
    before = model.state_dict(keep_vars=True)
    assert parallel.convert_syncbn_model(model, channel_last=True) is model
    after, layer = model.state_dict(keep_vars=True), model[0]
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert layer is model[1][1] is model[2] and model[1][0] is instance and type(model[3]) is SyncBatchNorm
    assert (type(layer), layer.eps, layer.momentum, layer.channel_last) == (SyncBatchNorm, 0.1, None, True)
    assert (layer.training, layer.bias.requires_grad, model[3].training) == (False, False, True)
    assert type(parallel.convert_syncbn_model(shared)) is SyncBatchNorm


def test_conversion_keeps_hooks_and_extras():
    layer, loads, x = nn.BatchNorm1d(3), [], torch.randn(4, 3)
    layer.register_buffer("gain", torch.full((), 2.0))
    handle = layer.register_forward_hook(lambda module, inputs, output: output.relu() * module.gain)
    layer._register_load_state_dict_pre_hook(lambda module, *_: loads.append(module.gain.item()), with_module=True)
    prune.l1_unstructured(layer, "weight", 1)
    plain, want = nn.functional.batch_norm(x, None, None, layer.weight, layer.bias, True), layer(x)
    model = parallel.convert_syncbn_model(nn.Sequential(layer))
    del layer
    assert_same(model(x), want)
    model.load_state_dict(model.state_dict())
    handle.remove()
    assert_same([model(x), loads], [plain, [2.0]])


class Rectified(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class RectifiedAndSynchronized(SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


def test_conversion_keeps_a_subclass_of_ours():
    assert parallel.convert_syncbn_model(RectifiedAndSynchronized(3))(torch.randn(4, 3)).min() == 0


@pytest.mark.parametrize(
    "kind, extras, message",
    [
        (nn.BatchNorm1d, dict(activation=nn.ReLU()), "BatchNorm1d with layers of its own"),
        (nn.BatchNorm1d, dict(train=print), "BatchNorm1d with a `train` of its own"),
        (Rectified, {}, "Rectified with a `forward` of its own"),
        (nn.LazyBatchNorm1d, {}, "LazyBatchNorm1d that does not know its size"),
    ],
)
@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_conversion_refuses_to_drop_anything(kind, extras, message):
    model = nn.Sequential(nn.BatchNorm1d(3), kind(3))
    for name, value in extras.items():
        setattr(model[1], name, value)
    with pytest.raises(TypeError, match="1 is a " + message):
        parallel.convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm1d


@pytest.mark.parametrize(
    "inputs, error, message",
    [
        ([torch.ones(3)], ValueError, "at least 2 dimensions"),
        ([torch.ones(2, 4)], RuntimeError, "4 channels"),
        ([torch.ones(2, 3).long()], TypeError, "floating-point"),
        ([torch.ones(2, 3), torch.ones(3)], ValueError, "input's shape"),
        ([torch.ones(1, 3)], ValueError, "more than 1 value"),
    ],
)
def test_bad_input_changes_nothing(inputs, error, message):
    layer = SyncBatchNorm(3)
    with pytest.raises(error, match=message):
        layer(*inputs)
    assert_same(layer.state_dict(), nn.BatchNorm1d(3).state_dict())


def test_groups_of_no_ranks_mean_the_default():
    assert parallel.create_syncbn_process_group(0) is None
    with pytest.raises(RuntimeError, match="needs a process group"):
        parallel.create_syncbn_process_group(2)
