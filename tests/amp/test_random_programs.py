"""Seeded random programs under each level, beside the same program on a plain float32 model.

All numbers are small multiples of powers of two, so both must agree to the last bit.
"""

import contextlib
import copy
import math
import random

import pytest
import torch
from torch import nn

from apex import amp
from apex.optimizers import FusedSGD
from support.compare import assert_same

SIZE = 3


class Model(nn.Module):
    """A weight's gradient is its slope, plus 1 wherever the forward saw it above 2. So stale weights would show."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(torch.ones(SIZE)) for _ in range(3))

    def forward(self, slopes):
        wide = [(self.weights[index].float(), slope) for index, slope in slopes.items()]
        return sum((weight * (slope + (weight > 2.2))).sum() for weight, slope in wide)


class Program:
    def __init__(self, device, level, kind, seed):
        self.device, self.level, self.kind, self.random = device, level, kind, random.Random(seed)
        self.rate = 2.0**-13 if level != "O3" else 2.0**-3  # O3 has no bits beyond float16's
        self.options = dict(opt_level=level, max_loss_scale=64.0, verbosity=0)
        self.options["loss_scale"] = "dynamic" if seed % 2 else None
        self.is_dynamic = bool(seed % 2) or level in ("O1", "O2")
        self.plain, self.model, self.used = Model(), Model().to(device), 2
        self.is_spoiled = False
        self.start()

    def optimizer_for(self, model, kind):
        return kind([{"params": [model.weights[index]]} for index in range(self.used)], lr=self.rate)

    def start(self):
        self.reference = self.optimizer_for(self.plain, torch.optim.SGD)
        _, self.optimizer = amp.initialize(self.model, self.optimizer_for(self.model, self.kind), **self.options)

    def slopes(self):
        chosen = self.random.sample(range(self.used), self.random.randint(1, self.used))
        return {index: float(self.random.randint(-4, 4)) for index in chosen}

    def either_view(self):
        view = self.model.weights if self.random.random() < 0.5 else amp.master_params(self.optimizer)
        return list(view)[: self.used]

    def backward(self, slopes, **options):
        with amp.scale_loss(self.model(slopes), self.optimizer, **options) as loss:
            loss.backward()
        self.plain(slopes).backward()

    # What a program may do

    def accumulate(self):
        self.backward(self.slopes())

    def accumulate_with_delay(self):
        self.backward(self.slopes(), delay_unscale=True)
        self.random.choice([self.accumulate, self.step, self.clear_optimizer])()

    def backward_outside_the_block(self):
        if not self.is_spoiled:
            slopes = self.slopes()
            self.model(slopes).backward()
            self.plain(slopes).backward()

    def overflow(self):
        if self.is_dynamic and amp._amp_state.loss_scalers[0].loss_scale() > 1:
            self.backward({**self.slopes(), 0: math.inf})
            self.is_spoiled = True

    def fail_in_mid_call(self):
        with contextlib.suppress(MemoryError), amp.scale_loss(self.model(self.slopes()), self.optimizer) as loss:
            if self.random.random() < 0.5:
                loss.backward()
            raise MemoryError

    def clear_optimizer(self):
        self.optimizer.zero_grad(*self.random.choice([(), (True,), (False,)]))
        self.plain.zero_grad(set_to_none=True)
        self.is_spoiled = False

    def clear_a_view(self):
        in_place = self.random.random() < 0.5
        for param in self.either_view():
            param.grad.data.zero_() if in_place and param.grad is not None else setattr(param, "grad", None)
        self.plain.zero_grad(set_to_none=True)
        self.is_spoiled = False
        # An assignment to one view reaches the other with the next call of the model or of amp.
        self.random.choice([self.accumulate, self.step, lambda: self.model({0: 0.0})])()

    def clip(self):
        for param in [*self.either_view(), *self.plain.weights] if not self.is_spoiled else ():
            if param.grad is not None:
                param.grad.data.copy_(param.grad.float().clamp(-2, 2))

    def edit_a_weight(self):
        index, value = self.random.randrange(self.used), float(self.random.randint(3, 40)) / 4
        self.model({0: 0.0})  # of two writes with nothing between them, the one to the model would win
        if (self.model.weights[index] == value).any():  # only a change of value shows
            return
        target = self.random.choice([*self.either_view()[index:][:1], self.model.state_dict()[f"weights.{index}"]])
        with torch.no_grad():
            (target if self.random.random() < 0.5 else target.data).fill_(value)
            self.plain.weights[index].fill_(value)

    def step(self):
        self.optimizer.step()
        if not self.is_spoiled:
            self.reference.step()
        self.is_spoiled = False
        self.plain.zero_grad(set_to_none=True)
        self.random.choice([self.optimizer, self.model]).zero_grad(set_to_none=self.random.random() < 0.5)

    def add_a_group(self):
        if self.used < 3:
            self.used += 1
            self.optimizer.add_param_group({"params": [self.model.weights[2]]})
            self.reference.add_param_group({"params": [self.plain.weights[2]]})

    def save_and_load(self):
        self.clear_optimizer()
        saved = copy.deepcopy([part.state_dict() for part in (self.model, self.optimizer, amp)])
        self.model, loads_first = Model().to(self.device), self.random.random() < 0.5
        if loads_first:
            self.model.load_state_dict(saved[0])
        self.start()
        for part, state in list(zip((self.model, self.optimizer, amp), saved))[loads_first:]:
            part.load_state_dict(state)

    def initialize_again(self):
        self.clear_optimizer()
        if self.random.random() < 0.5:
            self.start()  # with a new optimizer
        else:
            amp.deinitialize()
            amp.initialize(self.model, self.optimizer, **self.options)

    # What must hold

    def check_gradients(self):
        for ours, plain in zip(self.either_view(), self.plain.weights) if not self.is_spoiled else ():
            got, want = (torch.zeros(SIZE) if each.grad is None else each.grad for each in (ours, plain))
            assert_same(got.float().cpu(), want)

    def check_weights(self):
        for (name, saved), weight, plain in zip(
            self.model.state_dict().items(), self.model.weights, self.plain.weights
        ):
            assert_same([name, saved.float().cpu()], [name, plain.detach()])
            assert_same(weight.detach().cpu(), plain.detach().to(weight.dtype))


ACTIONS = [
    name for name in vars(Program) if name not in ("optimizer_for", "start", "slopes", "either_view", "backward")
]
ACTIONS = [name for name in ACTIONS if not name.startswith("_")] + ["accumulate", "step"] * 2


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
def test_any_program_gives_what_it_gives_in_float32(device, level, kind):
    for seed in range(8 if level == "O2" else 2):
        program = Program(device, level, kind, seed)
        for _ in range(50):
            action = program.random.choice(ACTIONS)
            print(seed, action)  # pytest shows these after a failure
            getattr(program, action)()
        program.step()
        program.check_weights()
        amp.deinitialize()
        assert_same(
            [weight.detach().cpu() for weight in program.model.weights], [*map(torch.detach, program.plain.weights)]
        )
