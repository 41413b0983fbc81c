"""A real model under FSDP2 and tensor parallelism, beside the float64 model of one process on the joined batch."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

from apex import amp
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedSGD
from apex.parallel import DistributedDataParallel, Reducer
from apogee._runtime import backend
from support import emulator, formulas
from support.compare import BF16, F64, assert_rounded, assert_same, exact
from support.machine import ROOT
from support.manual import snippets
from support.optimizers import RECIPES, Model
from support.ranks import rank_device
from support.sharded import kernels_serve_every_placement, make_grid, only_fast_paths, shards, whole

# Rates on the device are float32, as are NovoGrad's first norms and the factors made of them.
OPERATIONS = dict(arithmetic=torch.float32, operations=4)


def make_net(dtype=F64):
    torch.manual_seed(0)
    layers = [torch.nn.LayerNorm(6), torch.nn.Linear(6, 24), torch.nn.Tanh(), torch.nn.Linear(24, 5)]
    return torch.nn.Sequential(*layers, torch.nn.Linear(5, 1)).to(dtype)  # the last has empty shards


def parallelize(net, strategy, **options):
    """Returns the mesh of the ranks that share the batch out, or None."""
    line = init_device_mesh(rank_device().type, (dist.get_world_size(),))
    grid = make_grid("outer", "inner")
    if "tp" in strategy:
        plan = {"1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel(output_layouts=Replicate())}
        plan["0"] = SequenceParallel()  # its gradients are Partial
        tensor_mesh = line if strategy == "tp" else grid["inner"]
        parallelize_module(net, tensor_mesh, plan)
        net[0].register_forward_pre_hook(
            lambda _, args: args[0].chunk(tensor_mesh.size(), 1)[tensor_mesh.get_local_rank()], prepend=True
        )
    if strategy == "tp":
        return None
    for module in (net[1], net):
        fully_shard(module, mesh={"fsdp": line, "hsdp": grid, "fsdp+tp": grid["outer"]}[strategy], **options)
    return grid["outer"] if strategy == "fsdp+tp" else line


def backward(net, step, batch_mesh=None, device=None):
    first = next(net.parameters())
    inputs = torch.randn(12, 12, 6, generator=torch.Generator().manual_seed(step))
    inputs = inputs.to(device or first.device, first.dtype)
    if batch_mesh is not None:
        inputs = inputs.chunk(batch_mesh.size())[batch_mesh.get_local_rank()]
    net.zero_grad()
    (net(inputs) - inputs[..., :1]).square().mean().backward()


class Run:
    def __init__(self, name, strategy, dtype=F64, **options):
        self.net = make_net(dtype).to(rank_device())
        self.batch_mesh = parallelize(self.net, strategy, **options)
        self.params = list(self.net.parameters())
        self.optimizer = RECIPES[name].build(self.params)

    def train(self, steps):
        for step in steps:
            backward(self.net, step, self.batch_mesh)
            with only_fast_paths():
                clip_grad_norm_(self.params, 0.25)
                self.optimizer.step()
        self.net.zero_grad()

    def save(self, folder, options):
        weights, state = get_state_dict(self.net, self.optimizer, options=options)
        dcp.save({"weights": weights, "state": state}, checkpoint_id=folder)

    def load(self, folder, options):
        weights, state = get_state_dict(self.net, self.optimizer, options=options)
        saved = {"weights": weights, "state": state}
        dcp.load(saved, checkpoint_id=folder)
        loaded = dict(model_state_dict=saved["weights"], optim_state_dict=saved["state"])
        set_state_dict(self.net, self.optimizer, options=options, **loaded)

    def check_loading_whole_tensors(self):
        saved = self.optimizer.state_dict()
        states = {key: {name: whole(value) for name, value in state.items()} for key, state in saved["state"].items()}
        self.optimizer.load_state_dict({**saved, "state": states})
        for key, state in self.optimizer.state_dict()["state"].items():
            assert_same(shards(state.values()), shards(saved["state"][key].values()))

    def check(self, name, steps):
        net = make_net()
        params = list(net.parameters())
        model = Model(RECIPES[name], params)
        for step in range(steps):
            backward(net, step)
            for param, grad in zip(params, formulas.clipped([exact(param.grad) for param in params], 0.25)):
                param.grad = grad
            model.step(params)
            for param, weight in zip(params, model.weights):
                param.data.copy_(weight)
        for param, want in zip(self.params, model.weights):
            assert_rounded(whole(param), want, **OPERATIONS)


# Recipe, strategy of the first run, strategy of the second, whether the checkpoint's keys are flattened
RESUMES = [
    ("adamw", "fsdp", "fsdp", False),
    ("adam_one_pass", "tp", "hsdp", True),
    ("lamb", "fsdp+tp", "fsdp", False),
    ("novograd", "hsdp", "fsdp+tp", False),
    ("sgd_one_pass", "fsdp", "tp", True),
]


def train_and_save(folder):
    warnings.simplefilter("ignore", FutureWarning)
    for name, strategy, _, flat in RESUMES:
        run = Run(name, strategy)
        run.train(range(2))
        run.check(name, 2)
        run.check_loading_whole_tensors()
        run.save(f"{folder}/{name}", StateDictOptions(flatten_optimizer_state_dict=flat))
    run = Run("adam_masters", "fsdp", BF16)
    run.train(range(2))
    run.save(f"{folder}/masters", StateDictOptions(flatten_optimizer_state_dict=True))
    masters = _masters(run)
    assert any(not torch.equal(master, master.to(BF16).float()) for master in masters)
    if dist.get_rank() == 0:
        torch.save(masters, f"{folder}/masters.pt")
    follow_the_manual(folder)


def follow_the_manual(folder):
    os.chdir(folder)
    device = rank_device()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(device)
    whole = torch.autograd.grad(model(torch.ones(2, 4, device=device)).mean(), list(model.parameters()))
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    names = dict(model=model, mesh=mesh, batch=torch.ones(2, 4, device=device))
    for block in snippets(ROOT / "docs/dtensor.md", "py"):
        exec(block, names)
    assert int(names["optimizer"].param_groups[0]["step"]) == 1
    torch.testing.assert_close(names["optimizer"].grad_norm, torch.cat([each.flatten() for each in whole]).norm())


def load_and_train(folder):
    warnings.simplefilter("ignore", FutureWarning)
    for name, _, strategy, flat in RESUMES:
        run = Run(name, strategy)
        run.load(f"{folder}/{name}", StateDictOptions(flatten_optimizer_state_dict=flat))
        run.train([2])
        run.check(name, 3)
    run = Run("adam_masters", "fsdp", BF16)
    run.load(f"{folder}/masters", StateDictOptions(flatten_optimizer_state_dict=True))
    assert [int(group["step"]) for group in run.optimizer.param_groups] == [2, 2]
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0
    run.train([2])
    assert_same(_masters(run), torch.load(f"{folder}/masters.pt"))


def meet_other_features():
    warnings.simplefilter("ignore", FutureWarning)
    for wrap in (DistributedDataParallel, Reducer):
        with pytest.raises(TypeError, match="fully_shard"):
            wrap(Run("adamw", "fsdp").net)
    skip_together_under_amp()
    train_offloaded()


def skip_together_under_amp():
    device = rank_device()
    net = torch.nn.Linear(2, 4, bias=False).to(device)
    torch.nn.init.zeros_(net.weight)
    fully_shard(net, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = FusedSGD(net.parameters(), lr=1.0)
    for level in ("O2", "O3"):
        with pytest.raises(RuntimeError, match="weight is a DTensor"):
            amp.initialize(net, optimizer, opt_level=level, verbosity=0)
    amp.initialize(net, optimizer, opt_level="O1", max_loss_scale=8.0, verbosity=0)
    for first_row, weight, scale in [(1.0, -3.0, 8.0), (float("inf"), -3.0, 4.0), (1.0, -6.0, 4.0)]:
        optimizer.zero_grad()
        for sync, first in [(True, 1.0), (False, first_row), (True, 1.0)]:  # only rank 0's shard overflows
            net.set_requires_gradient_sync(sync)
            rows = net(torch.ones(1, 2, device=device)).float() * torch.tensor([first, 1.0, 1.0, 1.0], device=device)
            with amp.scale_loss(rows.sum(), optimizer, delay_unscale=not sync) as loss:
                loss.backward()
        optimizer.step()
        assert whole(net.weight).unique().tolist() == [weight]
        assert amp.state_dict()["loss_scaler0"]["loss_scale"] == scale
    amp.deinitialize()


def train_offloaded():
    os.environ["APOGEE_BACKEND"] = "auto"  # the shards are on the CPU, where no kernel runs
    for name in ("adam_one_pass", "lamb"):
        run = Run(name, "fsdp", offload_policy=CPUOffloadPolicy(pin_memory=rank_device().type == "cuda"))
        for step in range(2):
            backward(run.net, step, run.batch_mesh, rank_device())
            clip_grad_norm_(run.params, 0.25)
            run.optimizer.step()
        assert {shard.device.type for shard in shards(run.params)} == {"cpu"}
        run.params = [param.detach().to(rank_device()) for param in run.params]  # NCCL cannot gather them there
        run.check(name, 2)


def train_in_the_emulator():
    os.environ["APOGEE_BACKEND"] = "kernels"  # which forbids the portable path
    backend._gpus[torch.device("cpu")] = emulator.shared_gpu()
    for name, strategy in [("adam_one_pass", "fsdp"), ("lamb", "fsdp+tp")]:
        run = Run(name, strategy)
        run.train(range(2))
        run.check(name, 2)
    kernels_serve_every_placement()


def _masters(run):
    return [whole(master).cpu() for group in run.optimizer.param_groups_master for master in group["params"]]
