"""Checks on DTensors of every placement. They run on each rank, so the workers must be able to import them."""

import contextlib
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import amp_C
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from apex.parallel.LARC import LARC
from apogee._multi_tensor import spread
from support import formulas
from support.compare import BF16, F32, F64, assert_rounded, assert_same, exact, snapshot
from support.optimizers import RECIPES, Model, make_params, set_grads
from support.ranks import rank_device


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def shards(tensors):
    return [tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach() for tensor in tensors]


def only_fast_paths():
    return mock.patch("apogee._runtime.backend.fall_back", side_effect=AssertionError("a shard went the slow way"))


def make_grid(*names):
    """A mesh of two dimensions over all ranks: 2 x 2, or else 1 x all."""
    size = dist.get_world_size()
    return init_device_mesh(rank_device().type, (2, 2) if size == 4 else (1, size), mesh_dim_names=names)


def place(tensor, mesh, placements):
    """`tensor` as a DTensor. A pending sum is all on its last rank, so that its terms differ and add up exactly."""
    if mesh is None:
        return tensor.detach().clone()
    settled = [Replicate() if each.is_partial() else each for each in placements]
    shard = distribute_tensor(tensor.detach().clone(), mesh, settled).to_local().clone()
    for dim, each in enumerate(placements):
        if each == Partial("sum") and mesh.get_local_rank(dim) != mesh.size(dim) - 1:
            shard.zero_()
    return DTensor.from_local(shard, mesh, placements, shape=tensor.shape, stride=tensor.stride())


class Zoo:
    """Parameters with every kind of placement, beside whole twins."""

    def __init__(self, grid, dtypes=(F32,)):
        line = grid["inner"]
        self.kinds = [  # shape, mesh, the parameter's placements, the gradient's
            ((7,), line, [Shard(0)], [Shard(0)]),  # uneven
            ((1,), line, [Shard(0)], [Shard(0)]),  # empty on all ranks but one
            ((5, 3), None, None, None),
            ((9, 150), grid, [Shard(0), Shard(1)], [Shard(0), Shard(1)]),
            ((6, 2), grid, [Replicate(), Shard(0)], [Replicate(), Shard(0)]),
            ((3,), line, [Replicate()], [Replicate()]),
            ((4,), line, [Replicate()], [Partial()]),
            ((2, 3), line, [Replicate()], [Partial()]),
            ((5, 2), grid, [Shard(0), Replicate()], [Shard(0), Partial()]),
            ((4, 6), line, [Shard(0)], [Shard(1)]),
            ((12, 2), line, [Shard(0)], [Partial()]),
            ((5,), grid["outer"], [Shard(0)], [Replicate()]),
        ]
        twins = make_params(rank_device(), shapes=[kind[0] for kind in self.kinds])
        self.twins = [torch.nn.Parameter(twin.detach().to(dtypes[i % len(dtypes)])) for i, twin in enumerate(twins)]
        self.params = [torch.nn.Parameter(place(twin, *kind[1:3])) for twin, kind in zip(self.twins, self.kinds)]

    def set_grads(self, seed, absent=(), scale=1.0, spoil=None):
        """`spoil` goes into one element, which one rank of a sharded dimension holds."""
        set_grads(self.twins, seed, absent)
        for index, (param, twin, (_, mesh, _, placements)) in enumerate(zip(self.params, self.twins, self.kinds)):
            grad = None if twin.grad is None else twin.grad * scale
            if spoil is not None and index == spoil[0]:
                grad.view(-1)[-1] = spoil[1]
            param.grad = None if grad is None else place(grad, mesh, placements)

    def follow(self):
        """The float64 model goes on from 16-bit weights as they were rounded."""
        for param, twin in zip(self.params, self.twins):
            twin.data.copy_(whole(param))

    def check(self, weights):
        for param, want in zip(self.params, weights):
            assert_rounded(whole(param), want, F32)  # float64 tensors share a norm with the float32 ones

    @property
    def grads(self):
        return [param.grad for param in self.params if param.grad is not None]


def assert_same_on_all_ranks(value):
    values = [torch.empty_like(value) for _ in range(dist.get_world_size())]
    dist.all_gather(values, value.contiguous())
    assert_same(values, [value] * len(values))


def steps_equal_whole_ones(grid, names, dtypes):
    for name in names:
        zoo = Zoo(grid, dtypes)
        optimizer, model = RECIPES[name].build(zoo.params), Model(RECIPES[name], zoo.twins)
        for seed, absent in enumerate([(), (0, 6)]):
            zoo.set_grads(seed, absent)
            model.step(zoo.twins)
            before = snapshot(shards(zoo.grads))
            with only_fast_paths():
                optimizer.step()
            assert_same(shards(zoo.grads), before)
            zoo.check(model.weights)
            zoo.follow()
            optimizer.load_state_dict(optimizer.state_dict())
        if optimizer.grad_norm is not None:
            assert_same_on_all_ranks(optimizer.grad_norm)


def lean_state_rounds_replicas_alike_and_shards_apart(grid):
    ones = torch.ones(24, 192, dtype=BF16, device=rank_device())
    placements = [[Replicate(), Replicate()], [Replicate(), Shard(0)], [Shard(0), Shard(1)]]
    for kind in (FusedAdam, FusedSGD):
        torch.manual_seed(dist.get_rank())
        params = [torch.nn.Parameter(place(ones, grid, each)) for each in placements]
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = kind(params, lr=2**-9, max_grad_norm=1e3, state_dtype=BF16)  # half the way to the next number
        with only_fast_paths():
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        for param, distinct in zip(params, [1, grid.size(1), grid.size()]):
            (shard,) = shards([param])
            parts = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, shard)
            assert len(torch.stack(parts).float().unique(dim=0)) == distinct
            assert float((exact(whole(param)) < 1).double().mean()) == pytest.approx(0.5, abs=0.03)
            moments = [value for key, value in optimizer.state[param].items() if key != "step"]
            assert {(each.dtype, each.placements) for each in moments} == {(BF16, param.placements)}


def clipping_equals_that_of_whole_tensors(grid, orders):
    zoo = Zoo(grid)
    for order in orders:
        zoo.set_grads(0)
        grads, held = [exact(twin.grad) for twin in zoo.twins], zoo.grads
        want = torch.stack([grad.norm(order) for grad in grads]).norm(order)
        limit = float(want) / 4
        norm = clip_grad_norm_(zoo.params, limit, order)
        assert_rounded(norm.full_tensor(), want)
        assert_same_on_all_ranks(norm.to_local())
        for grad, original in zip(held, grads):
            assert_rounded(whole(grad), original * limit / (want + 1e-6))
    for order in (2, math.inf):
        zoo.set_grads(0, spoil=(3, math.nan))
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(zoo.params, 1.0, order, error_if_nonfinite=True)


def an_overflow_on_one_rank_skips_the_step_on_all(grid, names):
    for name in names:
        zoo = Zoo(grid)
        optimizer, model = RECIPES[name].build(zoo.params), Model(RECIPES[name], zoo.twins)
        scaler = torch.amp.GradScaler(rank_device().type, init_scale=64.0)
        scaler.scale(torch.zeros((), device=rank_device()))
        for seed, spoil in enumerate([(3, math.inf), (6, math.nan), None]):
            zoo.set_grads(seed, scale=scaler.get_scale(), spoil=spoil)
            scaler.step(optimizer)
            scaler.update()
        model.step(zoo.twins)
        zoo.check(model.weights)
        assert scaler.get_scale() == 16.0
        if name == "adam_capturable":  # it leaves the gradients unscaled
            assert_same([whole(grad) for grad in zoo.grads], [twin.grad for twin in zoo.twins])


def a_finding_of_one_rank_alone_skips_the_step_on_all(grid):
    zoo = Zoo(grid)
    optimizer = RECIPES["adam_capturable"].build(zoo.params)
    zoo.set_grads(0, spoil=(3, math.inf))
    optimizer.found_inf = shards(zoo.grads)[3].isinf().any().float()  # as GradScaler's other protocol hands it over
    optimizer.step()
    assert_same([whole(param) for param in zoo.params], [twin.detach() for twin in zoo.twins])


def larc_equals_that_of_whole_tensors(grid):
    zoo = Zoo(grid)
    zoo.set_grads(0)
    wanted = []
    for p, g in [(exact(twin), exact(twin.grad)) for twin in zoo.twins]:
        wanted.append(p - (g + 0.25 * p) * 0.02 * p.norm() / (g.norm() + 0.25 * p.norm() + 1e-8))
    LARC(FusedSGD(zoo.params, lr=1.0, weight_decay=0.25), clip=False).step()
    zoo.check(wanted)


def amp_c_measures_whole_tensors_and_shares_its_flag(grid):
    zoo, flag = Zoo(grid), torch.zeros(1, dtype=torch.int32, device=rank_device())
    zoo.set_grads(0)
    total, each = amp_C.multi_tensor_l2norm(1, flag, [zoo.grads], True)
    norms = torch.stack([exact(twin.grad).norm() for twin in zoo.twins])
    assert_rounded(each, norms)
    assert_rounded(total, norms.norm().reshape(1))
    assert not flag
    zoo.set_grads(0, spoil=(3, math.inf))
    amp_C.multi_tensor_scale(1, flag, [zoo.grads, zoo.grads], 0.5)
    assert flag


def lamb_takes_16_bit_moments(grid):
    zoo, flag = Zoo(grid), torch.zeros(1, dtype=torch.int32, device=rank_device())
    zoo.set_grads(0)
    moments = [[torch.ones_like(param, dtype=dtype) for param in zoo.params] for dtype in (F32, BF16)]
    amp_C.multi_tensor_lamb(1, flag, [zoo.grads, zoo.params, *moments], 0.125, 0.5, 0.75, 0.01, 1, 1, 0.25, 1, 1, 1, 0)
    for param, exp_avg, exp_avg_sq, twin in zip(zoo.params, *moments, zoo.twins):
        ones = torch.ones_like(exact(twin))
        options = dict(betas=(0.5, 0.75), eps=0.01, step=1, decay=0.25, decoupled=True)
        for got, want in zip(
            (param, exp_avg, exp_avg_sq), formulas.lamb(exact(twin.grad), exact(twin), ones, ones, 0.125, **options)
        ):
            assert_rounded(whole(got), want)


def a_gradient_may_still_be_on_its_way(grid):
    line, ones = grid["inner"], torch.ones(4, device=rank_device())
    param = torch.nn.Parameter(place(ones, line, [Replicate()]))
    param.grad = place(4 * ones, line, [Partial()]).redistribute(line, [Replicate()], async_op=True)
    with only_fast_paths():
        FusedSGD([param], lr=0.5).step()
    assert_same(whole(param), -ones)


def masters_follow_writes_to_the_shards(grid):
    zoo = Zoo(grid, [BF16])
    optimizer = RECIPES["adam_masters"].build(zoo.params, lr=0.0)
    zoo.set_grads(0)
    optimizer.step()
    with torch.no_grad():
        zoo.params[0].to_local().fill_(5.0)
    optimizer.step()
    assert whole(zoo.params[0]).tolist() == [5.0] * 7


def a_checkpoint_of_whole_tensors_loads(grid):
    zoo, recipe = Zoo(grid, [BF16]), RECIPES["adam_masters"]
    plain, model = recipe.build(zoo.twins), Model(recipe, zoo.twins)
    zoo.set_grads(0)
    model.step(zoo.twins)
    plain.step()
    zoo.params = [torch.nn.Parameter(place(twin, *kind[1:3])) for twin, kind in zip(zoo.twins, zoo.kinds)]
    optimizer = recipe.build(zoo.params)
    optimizer.load_state_dict(plain.state_dict())
    zoo.set_grads(1)
    model.step(zoo.twins)
    optimizer.step()
    zoo.check(model.weights)
    with pytest.raises(ValueError, match=r"\['state'\]\[0\]\['exp_avg'\] is a DTensor.*full_tensor"):
        plain.load_state_dict(optimizer.state_dict())


def misfits_are_named_and_change_nothing(grid):
    line, ones = grid["inner"], torch.ones(12, 12, device=rank_device())
    for state, message in [
        (ones, r"\['params'\]\[0\] is a DTensor, but state\['exp_avg'\] of .* is not"),
        (place(ones, line, [Shard(1)]), r"state\['exp_avg'\] of .* is placed as"),
        (place(ones, grid, [Replicate(), Shard(0)]), r"state\['exp_avg'\] of .* is on DeviceMesh"),
        (place(ones[:1], line, [Shard(0)]), r"state\['exp_avg'\] of .* has shape \(1, 12\)"),
    ]:
        param = torch.nn.Parameter(place(ones, line, [Shard(0)]))
        param.grad, optimizer = torch.ones_like(param), FusedAdam([param])
        optimizer.state[param]["exp_avg"] = state
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()
        assert_same(whole(param), ones)
    param = torch.nn.Parameter(place(ones, line, [Partial()]))
    param.grad = place(ones, line, [Partial()])
    with pytest.raises(RuntimeError, match="cannot be written shard by shard"):
        FusedAdam([param]).step()


@contextlib.contextmanager
def host_must_not_wait():
    on_gpu = rank_device().type == "cuda"
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")


def collectives_do_not_grow_with_the_tensors(grid):
    line, ones = grid["inner"], torch.ones(4, device=rank_device())
    pairs = [([Shard(0)], [Shard(0)]), ([Replicate()], [Partial()])] * 5
    params = [torch.nn.Parameter(place(ones, line, placements)) for placements, _ in pairs]
    for param, (_, placements) in zip(params, pairs):
        param.grad = place(ones, line, placements)
    for call, gathers in [
        (FusedAdam(params).step, 0),
        (FusedAdam(params, max_grad_norm=1.0).step, 1),
        (FusedLAMB(params).step, 2),
        (lambda: clip_grad_norm_(params, 1.0), 1),
    ]:
        call()
        with host_must_not_wait():
            call()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call()
        names = [event.name for event in profile.events()]
        assert names.count("c10d::_allgather_base_") == gathers
        assert names.count("c10d::allreduce_") == (line.size() > 1)


def _talk_to_itself():
    """One rank needs no collective. Make it use them all the same, since one rank is all that NCCL gets here."""
    return mock.patch.object(spread, "_ranks_along", lambda mesh, dim: (0,))


def every_placement(names):
    """`names` are the recipes to step with."""
    warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself")
    grid = make_grid("outer", "inner")
    with _talk_to_itself() if dist.get_world_size() == 1 else contextlib.nullcontext():
        steps_equal_whole_ones(grid, names, [F32, BF16, F32, F64])
        lean_state_rounds_replicas_alike_and_shards_apart(grid)
        clipping_equals_that_of_whole_tensors(grid, [2, math.inf, 1, 3, 0, -math.inf])
        an_overflow_on_one_rank_skips_the_step_on_all(grid, ["adam_one_pass", "adam_capturable", "mixed_lamb"])
        a_finding_of_one_rank_alone_skips_the_step_on_all(grid)
        larc_equals_that_of_whole_tensors(grid)
        amp_c_measures_whole_tensors_and_shares_its_flag(grid)
        lamb_takes_16_bit_moments(grid)
        a_gradient_may_still_be_on_its_way(grid)
        masters_follow_writes_to_the_shards(grid)
        a_checkpoint_of_whole_tensors_loads(grid)
        misfits_are_named_and_change_nothing(grid)
        collectives_do_not_grow_with_the_tensors(grid)


def kernels_serve_every_placement():
    grid = make_grid("outer", "inner")
    steps_equal_whole_ones(grid, ["sgd_one_pass", "novograd_max"], [F32])
    lean_state_rounds_replicas_alike_and_shards_apart(grid)
    lamb_takes_16_bit_moments(grid)
    a_finding_of_one_rank_alone_skips_the_step_on_all(grid)
