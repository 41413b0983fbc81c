"""Checks that run on every rank. They live here so that the worker processes can import them."""

import torch

from apex.contrib.clip_grad import clip_grad_norm_
from support import formulas
from support.compare import assert_rounded, exact
from support.optimizers import RECIPES, Model, make_params, set_grads


def sharded_steps_equal_whole_ones():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    placements = [[Shard(0)], [Shard(0)], [Shard(1)], [Replicate()]]
    shapes = [(7,), (1,), (9, 500), (3,)]  # uneven shards, and an empty one
    for recipe in RECIPES.values():
        whole = make_params("cpu", shapes=shapes)
        params = [
            torch.nn.Parameter(distribute_tensor(p.detach().clone(), mesh, at)) for p, at in zip(whole, placements)
        ]
        optimizer, model = recipe.build(params), Model(recipe, whole)
        for seed in range(2):
            set_grads(whole, seed)
            for param, twin, at in zip(params, whole, placements):
                param.grad = distribute_tensor(twin.grad.clone(), mesh, at)
            model.step(whole)
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        for param, want in zip(params, model.weights):
            assert_rounded(param.full_tensor(), want)
    grads = [exact(twin.grad) for twin in whole]
    assert_rounded(clip_grad_norm_(params, 0.5).full_tensor(), formulas.total_norm(grads))
    for param, want in zip(params, formulas.clipped(grads, 0.5)):
        assert_rounded(param.grad.full_tensor(), want)
