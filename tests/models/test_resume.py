"""An interrupted run continues exactly. These tests also fail if Lightning's private counters change."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules import PacklightError, PreferenceDM
from tasks import DPO
from tests.helpers import distance, fit, metric, pair_flags, pairs, save_tiny

ROWS = pairs(10)


def run(name, folder, resume=None, data=None, model=None, saving=None, **options):
    """Two epochs of three steps, the last of them short."""
    module = DPO(**{"lr": 1e-2, "schedule": "cosine", "warmup": 1, **(model or {})})
    data = PreferenceDM(
        name,
        **{
            "train_data": ROWS,
            "val_data": ROWS[:2],
            "overlap": "allow",
            "batch_size": 2,
            "cache_dir": "cache",
            **(data or {}),
        },
    )
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving or {"every_n_train_steps": 1})
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": True, **options}
    watch = fit(module, data, [saver], resume and f"{resume[0]}/step={resume[1]}.ckpt", **options)
    return watch, module.state_dict()


@pytest.mark.parametrize("data", [{}, {"num_workers": 2}, {"packing": "bucketed"}, {"max_tokens": 120}], ids=str)
@pytest.mark.sampled(1)
def test_resuming_from_any_step_and_again(shallow, data):
    whole, weights = run(shallow, "whole", data=data)
    total = len(whole.rows)
    assert total >= 6 and whole.rows[: total // 2] != whole.rows[total // 2 :]
    for step in range(1, total):
        for folder in ("whole", f"from{step - 1}-whole")[: 1 + (step > 1)]:
            rest, ending = run(shallow, f"from{step}-{folder}", (folder, step), data)
            assert rest.rows == whole.rows[step:] and rest.losses == pytest.approx(whole.losses[step:], rel=1e-5)
            assert rest.validations == [done for done in whole.validations if done >= step]
            assert distance(ending, weights) < 1e-6


@pytest.mark.parametrize(
    "saving", [{"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}], ids=["epoch", "val"]
)
@pytest.mark.parametrize("interval", [1.0, 3])
def test_resuming_from_an_epochs_end_or_from_inside_a_step(shallow, saving, interval):
    whole, weights = run(shallow, "whole", saving=saving, val_check_interval=interval)
    step = min(int(file.stem[5:]) for file in Path("whole").iterdir())
    rest, ending = run(shallow, "rest", ("whole", step), saving=saving, val_check_interval=interval)
    assert rest.rows == whole.rows[step:] and distance(ending, weights) < 1e-6


def test_the_reference_stays_the_original_model_when_the_cache_and_its_files_are_gone(tokenizer):
    name = save_tiny("model", tokenizer)
    whole, weights = run(name, "whole")
    shutil.rmtree("cache")
    rest, ending = run(name, "rest", ("whole", 2), data={"batch_size": 4}, accumulate_grad_batches=1)
    assert rest.losses == pytest.approx(whole.losses[2:], rel=1e-4) and distance(ending, weights) < 1e-4
    shutil.rmtree("cache")
    save_tiny("model", tokenizer, seed=1)
    rest, ending = run(name, "other", ("whole", 2))
    assert rest.losses == pytest.approx(whole.losses[2:], rel=1e-4) and distance(ending, weights) < 1e-4


def test_lora_and_dropout_resume_exactly(tokenizer):
    name, model = save_tiny("model", tokenizer, "gpt2"), {"lora_rank": 2, "dropout": True}
    whole, weights = run(name, "whole", model=model)
    assert abs(whole.losses[0] - 0.6931) > 1e-3
    assert distance(run(name, "rest", ("whole", 2), model=model)[1], weights) < 1e-6


def test_changed_data_seed_or_global_batch_is_refused_and_init_from_starts_anew(shallow):
    run(shallow, "whole", max_steps=2)
    changes = {
        "training data changed": {"train_data": ROWS[::-1]},
        "seed was 0": {"seed": 1},
        "was 4 examples": {"batch_size": 3},
    }
    for reason, data in changes.items():
        with pytest.raises(PacklightError, match=f"{reason}.*init_from"):
            run(shallow, "other", ("whole", 2), data)
    start = {"init_from": "whole/step=2.ckpt"}
    new, weights = run(shallow, "new", data={"seed": 1}, model=start)
    assert new.losses[0] == pytest.approx(0.6931, abs=1e-4)
    saved = [torch.load(path)["state_dict"] for path in ("whole/step=2.ckpt", "new/step=1.ckpt")]
    assert distance(*saved) == 0  # The warm-up's first step has a learning rate of 0.
    shutil.rmtree("cache")
    assert distance(run(shallow, "rest", ("new", 3), {"seed": 1})[1], weights) < 1e-6


def test_a_batch_limit_that_clips_a_step_still_gives_a_mean(shallow):
    def gradients(**options):
        return fit(DPO(), PreferenceDM(shallow, ROWS, val_fraction=0, batch_size=4, packing="padded"), **options)

    clipped = gradients(accumulate_grad_batches=2, limit_train_batches=1)
    alone = fit(DPO(), PreferenceDM(shallow, [ROWS[row] for row in clipped.rows[0]], val_fraction=0))
    assert distance(clipped.gradients, alone.gradients) < 1e-4


def test_the_command_line_continues_a_stopped_run_and_its_metrics(cli, shallow):
    flags = pair_flags(shallow, 30)
    cli("fit", *flags, "--model.lr", 1e-3, "--trainer.max_epochs", 2, "--trainer.default_root_dir", "whole")
    cli("fit", *flags, "--model.lr", 1e-3, "--trainer.max_steps", 2, "--trainer.default_root_dir", "parts")
    cli("fit", "--ckpt_path", "parts/last.ckpt")
    cli("fit", "--ckpt_path", "parts/last.ckpt", "--trainer.max_epochs", 2)
    assert metric("parts", "train/loss") == pytest.approx(metric("whole", "train/loss"), rel=1e-5)
    assert metric("parts", "step") == metric("whole", "step")


def test_later_flags_win_and_a_refused_resumption_changes_nothing(cli, tokenizer):
    flags = ["--data", "SupervisedDM", "--data.model_name", save_tiny("model", tokenizer), "--data.batch_size", 2]
    cli("fit", *flags, "--trainer.accumulate_grad_batches=2", "--trainer.max_steps=2", "--trainer.default_root_dir=run")
    config, resume = Path("run/config.yaml").read_text(), ["fit", "--ckpt_path", "run/last.ckpt"]
    assert "seed was 0" in cli(*resume, "--data.seed", 1, fails=True)
    assert "was a datamodules.SupervisedDM" in cli(*resume, "--data", "GSM8KDM", fails=True)
    assert "LoRA settings" in cli(*resume, "--model.lora_rank", 2, fails=True)
    assert Path("run/config.yaml").read_text() == config
    Path("model").rename("moved")
    cli(*resume, "--model.lr", 1e-3, "--data.model_name", "moved")
    assert metric("run", "train/lr") == pytest.approx([2e-5] * 2 + [1e-3] * 4)


class Narrow(DPO):
    def __init__(self, beta: float | None = None):
        super().__init__(beta=beta or 0.5, loss="hinge")


def test_what_a_subclass_passes_on_counts_and_its_checkpoint_opens(cli, shallow):
    assert Narrow().hparams.beta == 0.5
    cli("fit", *pair_flags(shallow, 40), "--model", f"{__name__}.Narrow", "--trainer.default_root_dir=run")
    cli("validate", "--ckpt_path", "run/last.ckpt", "--trainer.default_root_dir", "run")
    first, again = metric("run", "val/loss")
    assert again == pytest.approx(first) and 0.8 < first < 1.01


def test_a_checkpoint_at_a_url_is_read_once(shallow):
    class Counting(TorchCheckpointIO):
        def load_checkpoint(self, *args, **kwargs):
            reads.append(args[0])
            return super().load_checkpoint(*args, **kwargs)

    def run():
        return DPO(lr=1e-2, lora_rank=2), PreferenceDM(shallow, pairs(24), max_tokens=300)

    reads, url = [], "memory://run/step=1.ckpt"
    saver = ModelCheckpoint("memory://run", "{step}", every_n_train_steps=1, save_top_k=-1)
    whole = fit(*run(), [saver], enable_checkpointing=True)
    assert fit(*run(), ckpt_path=url, plugins=[Counting()]).losses == whole.losses[1:] and reads == [url]
