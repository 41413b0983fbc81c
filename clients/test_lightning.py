"""Lightning 1.x's Apex plugin, which bypasses the returned model and enters through `training_step`."""

import pytest
import pytorch_lightning as lightning
import torch
from pytorch_lightning.plugins import ApexMixedPrecisionPlugin

from apex import amp


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.losses, self.dtypes = torch.nn.Linear(4, 4), [], set()

    def forward(self, x):
        y = self.layer(x)
        self.dtypes.add(y.dtype)
        return y

    def training_step(self, batch, index):
        loss = (self(batch).float() - batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def fit(folder, *plugins):
    torch.manual_seed(0)
    model, batches = Regression(), torch.utils.data.DataLoader(torch.randn(320, 4), 16)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = lightning.Trainer(
        default_root_dir=folder, max_epochs=1, gradient_clip_val=0.5, plugins=[*plugins], **quiet
    )
    trainer.fit(model, batches)
    return model, trainer


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_follows_the_float32_run(tmp_path, level, calls_of):
    wanted, started = fit(tmp_path / "float32")[0].losses, calls_of(amp, "initialize")
    model, trainer = fit(tmp_path, ApexMixedPrecisionPlugin(level))
    (((_, given), _, (_, returned)),) = started
    assert isinstance(given, list) and returned == given == trainer.optimizers
    assert model.dtypes == {torch.float16}
    assert model.layer.weight.dtype is (torch.float16 if level == "O2" else torch.float32)
    assert model.losses[-1] < model.losses[0] / 4 and model.losses == pytest.approx(wanted, abs=0.01)

    checkpoint = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    assert checkpoint["ApexMixedPrecisionPlugin"] == {"loss_scaler0": {"loss_scale": 2.0**16, "unskipped": 20}}
