"""Ignite's Apex trainer, on a model shaped like University1652's: one head serves two views in one forward."""

import torch
from baseline import assert_close
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from torch import nn

from apex import amp

HALF_EPSILON = torch.finfo(torch.float16).eps


class TwoViews(nn.Module):
    """Each view fills its own columns, so each use of the head leaves its gradient in a place of its own."""

    def __init__(self):
        super().__init__()
        self.head, self.dtypes = nn.Linear(4, 3), set()

    def forward(self, x):
        logits = self.head(x * torch.tensor([1.0, 1, 0, 0])), self.head(x * torch.tensor([0.0, 0, 1, 1]))
        self.dtypes.update(each.dtype for each in logits)
        return logits


def run(amp_mode, infinite_at=None):
    """The model, and its weight, its gradient and the loss scale after each batch."""
    torch.manual_seed(0)
    model, history = TwoViews(), []
    batches = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(4)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if amp_mode:
        model, optimizer = amp.initialize(model, optimizer, opt_level="O1")

    def criterion(logits, labels):
        loss = sum(nn.functional.cross_entropy(each, labels) for each in logits)
        return loss * float("inf") if trainer.state.iteration == infinite_at else loss

    trainer = create_supervised_trainer(model, optimizer, criterion, amp_mode=amp_mode, gradient_accumulation_steps=2)
    evaluator = create_supervised_evaluator(model)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: evaluator.run(batches))

    @trainer.on(Events.ITERATION_COMPLETED)
    def record():
        scale = amp.state_dict()["loss_scaler0"]["loss_scale"] if amp_mode else None
        history.append((model.head.weight.detach().clone(), model.head.weight.grad.clone(), scale))

    trainer.run(batches, max_epochs=3)
    return (model, *zip(*history))


def test_both_uses_give_their_gradient_also_after_an_evaluation():
    _, wanted_weights, wanted_grads, _ = run(None)
    model, weights, grads, _ = run("apex")
    assert model.dtypes == {torch.float16}
    assert all(grad.abs().amax(0).min() > 4 * HALF_EPSILON for grad in grads)
    assert_close([weights, grads], [wanted_weights, wanted_grads], HALF_EPSILON)


def test_an_infinite_loss_skips_its_update_and_halves_the_scale():
    _, weights, _, scales = run("apex", infinite_at=3)
    assert [not torch.equal(old, new) for old, new in zip(weights, weights[1:6])] == [True, False, False, False, True]
    assert (scales[1], scales[2]) == (2.0**16, 2.0**15)
    assert weights[-1].isfinite().all()
