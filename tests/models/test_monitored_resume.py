"""With Lightning's own monitoring callbacks, every checkpoint of a run leads to the same end."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from datamodules import PreferenceDM
from tasks import RewardModel
from tests.distributed.stopped import OnPlateau
from tests.helpers import distance, fit, pairs


class OnStepPlateau(OnPlateau):
    def configure_optimizers(self):
        found = super().configure_optimizers()
        found["lr_scheduler"] |= {"interval": "step", "frequency": 2}
        return found


def monitored(name, folder, interval, ckpt_path=None):
    val = [{**row, "chosen": row["rejected"], "rejected": row["chosen"]} for row in pairs(1, 2)] + pairs(3, 1)
    module, stopper = (OnPlateau if interval == 1.0 else OnStepPlateau)(), EarlyStopping("val/loss", patience=3)
    savers = [
        ModelCheckpoint(folder, "before-{step}", save_top_k=-1),
        best := ModelCheckpoint("best", "best", "val/loss", enable_version_counter=False),
        ModelCheckpoint(folder, "periodic-{step}", every_n_train_steps=4, save_top_k=-1),
    ]
    data = PreferenceDM(name, pairs(16), val, batch_size=4)
    fit(
        module,
        data,
        [stopper, *savers],
        ckpt_path,
        max_epochs=12,
        val_check_interval=interval,
        enable_checkpointing=True,
    )
    lr = module.trainer.optimizers[0].param_groups[0]["lr"]
    return (module.trainer.global_step, lr, stopper.wait_count, float(best.best_model_score)), module.state_dict()


@pytest.mark.parametrize("interval", [1.0, 2])
@pytest.mark.sampled(1)
def test_every_checkpoint_leads_to_the_same_end(shallow, interval):
    expected, weights = monitored(shallow, "whole", interval)
    assert expected[0] < 48 and expected[1] < 1e-2
    for path in sorted(Path("whole").iterdir()):
        got, own = monitored(shallow, "again", interval, path)
        assert got == expected and distance(own, weights) == 0, path


def test_the_first_releases_checkpoint_of_an_epochs_end_had_no_metrics_and_resumes_too(shallow):
    expected, weights = monitored(shallow, "whole", 1.0)
    checkpoint = torch.load("whole/before-step=4.ckpt")
    for name in ("hook", "waiting", "metrics", "plateau_pending"):
        del checkpoint["PreferenceDM"]["position"][name]
    torch.save(checkpoint, "old.ckpt")
    got, own = monitored(shallow, "again", 1.0, "old.ckpt")
    assert got[:3] == expected[:3] and distance(own, weights) == 0


def test_a_validation_inside_an_accumulated_step_counts_once(shallow):
    def run(folder, ckpt_path=None):
        saver = ModelCheckpoint(folder, "{step}", save_top_k=-1)
        data = PreferenceDM(shallow, pairs(16), pairs(2, 1), batch_size=2)
        options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_epochs": 2, "enable_checkpointing": True}
        return fit(RewardModel(), data, [saver], ckpt_path, **options).validations

    assert run("whole") == [1, 3, 5, 7] and run("again", "whole/step=1.ckpt") == [3, 5, 7]
