"""Seeded random programs on DistributedFusedAdam, beside a plain model of what each should do."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.contrib.clip_grad import clip_grad_norm_
from support import formulas
from support.compare import BF16, F32, assert_rounded, assert_same, exact
from support.machine import needs_torch
from support.ranks import SOME_GROUPS, on_ranks
from support.zero import KEYS, SMALL, DistributedFusedAdam, local_grads, loss_for, make_params, mean_grads, train

RULE = dict(betas=(0.5, 0.75), eps=1e-2)
LR, DECAY = 0.125, 0.25
FORMS = [
    (F32, {}),
    (BF16, dict(pipeline_size=1)),
    (F32, dict(overlap_grad_sync=False)),
    (F32, dict(contiguous_grad_buffer=True, contiguous_param_buffer=True)),
    (BF16, dict(capturable=True, param_sync_dtype=BF16)),
]


class Machine:
    """Each move acts on the optimizer, and on whole float64 tensors. All ranks make the same moves."""

    def __init__(self, device, dtype, options, seed):
        self.choices, self.options = random.Random(seed), options
        self.waiting = make_params(device, dtype)
        self.model = nn.ParameterList()
        self.states, self.grads, self.steps, self.optimizer = [], [], 0, None
        self.sizes = []
        self.add_a_group()

    def construct(self):
        params = iter(self.model)
        groups = [dict(params=[next(params) for _ in range(size)]) for size in self.sizes]
        self.optimizer = DistributedFusedAdam(
            groups, LR, weight_decay=DECAY, bucket_cap_mb=SMALL, **RULE, **self.options
        )

    @property
    def params(self):
        return list(self.model)

    def pick(self):
        return self.choices.randrange(len(self.states))

    def add_a_group(self):
        new, self.waiting = self.waiting[:2], self.waiting[2:]
        if new:
            self.model.extend(new)
            self.sizes.append(len(new))
            self.states += [[exact(param), exact(param) * 0, exact(param) * 0] for param in new]
            self.grads += [exact(param) * 0 for param in new]
            self.construct() if self.optimizer is None else self.optimizer.add_param_group(dict(params=new))

    def backward(self):
        """Each rank leaves out other parameters."""
        seed, size = self.choices.randrange(100), dist.get_world_size()
        used = [{0, *self.choices.choices(range(len(self.states)), k=6)} for _ in range(size)]
        greedy = self.choices.choice([None, None, False, True])
        with contextlib.nullcontext() if greedy is None else self.optimizer.no_sync(greedy):
            loss_for(self.params, seed, used[dist.get_rank()]).backward()
        for rank in range(size):
            for index in used[rank]:
                self.grads[index] += local_grads(self.params, seed, rank)[index] / size

    def add_by_hand(self):
        index, seed = self.pick(), self.choices.randrange(100)
        param, grad = self.params[index], local_grads(self.params, seed)[index]
        if param.grad is None:
            param.grad = grad.to(param)
        else:
            param.grad += grad.to(param)
        self.grads[index] += mean_grads(self.params, seed)[index]
        self.measure()

    def clear(self):
        self.choices.choice([self.optimizer, self.model]).zero_grad(set_to_none=self.choices.random() < 0.5)
        self.grads = [torch.zeros_like(grad) for grad in self.grads]

    def clear_one(self):
        self.measure()  # so that all ranks have something to clear
        index = self.pick()
        if self.choices.random() < 0.5 or self.params[index].grad is None:
            self.params[index].grad = None
        else:
            self.params[index].grad.data.zero_()
        self.grads[index].zero_()

    def measure(self):
        assert_rounded(self.optimizer.grad_norm(), formulas.total_norm(self.grads), operations=64)

    def clip(self):
        if self.choices.random() < 0.5:
            self.optimizer.clip_grad_norm(2.0)
        else:
            clip_grad_norm_(self.model.parameters(), 2.0)
        self.grads = formulas.clipped(self.grads, 2.0)

    def overflow(self):
        poison = float("inf") if dist.get_rank() == 0 else 0.0
        (self.params[0].float().sum() * poison).backward()
        self.optimizer.found_inf = torch.zeros((), device=self.params[0].device)
        self.optimizer.step()
        del self.optimizer.found_inf
        self.clear()

    def fail_in_a_backward(self):
        failing = self.params[0] * 1
        failing.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            (failing.float().sum() + loss_for(self.params, 0, range(1, 6))).backward()
        self.clear()

    def edit_a_weight(self):
        index, value = self.pick(), self.choices.randrange(8, 100)
        self.params[index].data.fill_(value)
        self.states[index][0].fill_(value)

    def step(self):
        self.optimizer.step()
        self.steps += 1
        rule = dict(RULE, step=self.steps, decay=DECAY, decoupled=True)
        self.states = [list(formulas.adam(grad, *state, LR, **rule)) for grad, state in zip(self.grads, self.states)]
        saved = self.check()
        assert_same(self.params, [saved["state"][index]["param"].to(p.dtype) for index, p in enumerate(self.params)])

    def start_again_from_a_checkpoint(self):
        saved = self.check()
        self.clear()
        if self.choices.random() < 0.5:
            self.construct()
        self.optimizer.load_state_dict(saved)

    def check(self):
        saved = self.optimizer.state_dict()
        assert int(saved["state"]["step"]) == self.steps
        for index, state in enumerate(self.states):
            for key, want in zip(KEYS, state):
                assert_rounded(saved["state"][index][key], want, operations=64)
        self.states = [[exact(saved["state"][index][key]) for key in KEYS] for index in range(len(self.states))]
        return saved


MOVES = [
    *["backward", "step"] * 3,
    *["clear", "clear", "clear_one", "clip", "measure", "add_by_hand", "overflow", "fail_in_a_backward"],
    *["edit_a_weight", "add_a_group", "start_again_from_a_checkpoint"],
]
SEEDS, LENGTH = 1, 50


@pytest.mark.parametrize("form", range(len(FORMS)))
@on_ranks(*SOME_GROUPS)
def test_random_programs(form, device):
    for seed in range(SEEDS):
        machine, done = Machine(device, *FORMS[form], 1000 * form + seed), []
        try:
            for _ in range(LENGTH):
                done.append(machine.choices.choice(MOVES))
                getattr(machine, done[-1])()
            machine.step()
        except Exception as error:
            raise AssertionError(f"Seed {seed}, after {' '.join(done)}") from error


def fails_at(count, call):
    """Whether `call` made `count` new tensors. The last of them runs out of memory."""
    from torch.utils._python_dispatch import TorchDispatchMode

    left = [count]

    class OutOfMemory(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "aten" and not (function._schema.is_mutable or function.is_view):
                left[0] -= 1
                if left[0] == 0:
                    raise MemoryError
            return function(*args, **(kwargs or {}))

    with contextlib.suppress(MemoryError), OutOfMemory():
        call()
    return left[0] <= 0


@needs_torch(2, 4)
@on_ranks(1)
def test_running_out_of_memory_anywhere_in_the_first_reduction_loses_nothing(device):
    for count in range(1, 200):
        params = make_params(device, BF16, [(300,), (5, 7)])
        optimizer = DistributedFusedAdam(params, bucket_cap_mb=SMALL)
        with optimizer.no_sync():
            loss_for(params, 0).backward()
        if not fails_at(count, optimizer.grad_sync):
            break
        assert_rounded(optimizer.grad_norm(), formulas.total_norm(mean_grads(params, 0)))
        state = optimizer.state_dict()["state"]
        assert_same([state[0]["param"], state[1]["param"]], [param.float() for param in params])
        train(optimizer, [1])
    assert 10 < count < 199
