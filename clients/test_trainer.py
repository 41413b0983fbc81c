"""The Trainer of transformers, with Apex's optimizer and with its amp backend."""

import pytest
import torch
from baseline import assert_close
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments, set_seed

from apex import amp
from apex.optimizers import FusedAdam


def trainer_for(folder, **options):
    set_seed(0)
    model = BertForMaskedLM(BertConfig(32, 16, 1, 2, 32, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    rows = [
        {"input_ids": row.index_fill(0, torch.tensor([1, 5]), 0), "labels": row} for row in torch.randint(8, (24, 8))
    ]
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        weight_decay=0.1,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return Trainer(model, arguments, train_dataset=rows)


def losses_of(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_fused_adam_trains_as_torchs_adamw_does(tmp_path):
    fused, plain = (trainer_for(tmp_path / name, optim=name) for name in ("adamw_apex_fused", "adamw_torch"))
    assert fused.train().training_loss == pytest.approx(plain.train().training_loss, abs=1e-5)
    assert type(fused.optimizer.optimizer) is FusedAdam
    assert_close(fused.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("first, tolerance", [("adamw_apex_fused", 0.0), ("adamw_torch", 1e-5)])
def test_resuming_ends_on_the_same_weights(tmp_path, first, tolerance):
    whole, resumed = trainer_for(tmp_path / "whole", optim=first), trainer_for(tmp_path, optim="adamw_apex_fused")
    whole.train()
    resumed.train(str(tmp_path / "whole" / "checkpoint-3"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), tolerance)


class StartLow(TrainerCallback):
    """Under O2 the model makes its loss in float16, which cannot hold a gradient of 2^16: that would cost a step."""

    def on_train_begin(self, *args, **kwargs):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 1024.0, "unskipped": 0}})


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_apex_backend_trains_in_float16(tmp_path, level):
    wanted, dtypes = losses_of(trainer_for(tmp_path / "float32", optim="adamw_torch")), set()
    options = dict(optim="adamw_apex_fused", fp16=True, half_precision_backend="apex", fp16_opt_level=level)
    trainer = trainer_for(tmp_path, **options)
    trainer.add_callback(StartLow)
    trainer.model.cls.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    assert losses_of(trainer) == pytest.approx(wanted, abs=0.01)
    assert trainer.use_apex and dtypes == {torch.float16}
    assert amp.state_dict()["loss_scaler0"]["unskipped"] == 6
