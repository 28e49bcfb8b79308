"""One resolver decides a run's options, in Python and on the command line alike."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from datamodules import PacklightError, PreferenceDM
from datamodules.resume.init_args import arguments_of
from tasks import DPO, RewardModel
from tasks.cli import main
from tasks.cli.top_level_help import COMMANDS
from tasks.commands.subcommands import Commands
from tasks.training.data_and_model_classes import data_classes, model_classes
from tests.helpers import (
    ROOT,
    SMOL,
    distance,
    fit,
    metric,
    pair_flags,
    pairs,
    read_jsonl,
    trainer,
    validate,
    write_jsonl,
)

SYSTEM = {"system": "Answer in one word."}


class Note(Callback):
    """Keeps every option with its value and its source, as a run has them."""

    found = None

    def on_train_start(self, trainer, module):
        Note.found = {
            f"{part}.{name}": (value, arguments_of(instance).sources[name])
            for part, instance in (("data", trainer.datamodule), ("model", module))
            for name, value in instance.hparams.items()
        }

    on_test_start = on_train_start


@pytest.fixture(scope="module")
def stored(tmp_path_factory, shallow):
    """A folder with one input of each kind."""
    folder = tmp_path_factory.mktemp("stored")
    write_jsonl(folder / "new.jsonl", [row | {"prompt": f"New {row['prompt']}"} for row in pairs(4, 1)])
    data = [f"--data.model_name={shallow}", f"--data.train_data={write_jsonl(folder / 'a.jsonl', pairs(8))}"]
    data += ["--data=PreferenceDM", f"--data.defaults={SYSTEM}", "--data.max_length=70", "--data.batch_size=4"]
    runs = {
        "policy": ["--model.beta=0.3", "--model.lora_rank=2", "--data.special_tokens=[<score>]"],
        "reward": ["--model=RewardModel", "--model.center_weight=0.1"],
    }
    for name, flags in runs.items():
        main(["fit", *data, *flags, "--trainer.accelerator=cpu", f"--trainer.default_root_dir={folder / name}"])
        main(["export", f"--ckpt_path={folder / name}", f"--output={folder / name}.export"])
    main(["export", f"--ckpt_path={folder}/policy", f"--output={folder}/policy.adapter", "--adapter=true"])
    main(["prepare", *data, f"--output={folder}/prepared"])
    return folder


NEW = {"data.test_data": "@new.jsonl"}
MORE = {"data.train_data": "@new.jsonl"}
CASES = {
    "a checkpoint, tested": ("test", DPO, {"ckpt_path": "@policy/last.ckpt", **NEW}, {"model.beta": "checkpoint"}),
    "a run's folder, resumed": (
        "fit",
        DPO,
        {"ckpt_path": "@policy", "model.lr": 0.5},
        {"data.train_data": "checkpoint", "model.lora_rank": "checkpoint", "model.lr": "given"},
    ),
    "an export, tested": (
        "test",
        DPO,
        {"data.model_name": "@policy.export", "data.max_length": 80, **NEW},
        {"model.beta": "export", "data.defaults": "export", "data.max_length": "given", "data.batch_size": "default"},
    ),
    "an adapter, tested": ("test", DPO, {"model.model_name": "@policy.adapter", **NEW}, {"data.model_name": "export"}),
    "a policy's export, trained": (
        "fit",
        DPO,
        {"data.model_name": "@policy.export", **MORE},
        {"model.beta": "default", "data.defaults": "default"},
    ),
    "a classifier's export, trained": (
        "fit",
        RewardModel,
        {"data.model_name": "@reward.export", **MORE},
        {"data.defaults": "export", "model.center_weight": "default"},
    ),
    "init_from, trained": (
        "fit",
        DPO,
        {"model.init_from": "@policy/last.ckpt", "model.lora_rank": 2, **MORE},
        {"data.special_tokens": "init_from", "model.beta": "default"},
    ),
    "init_from, tested": ("test", DPO, {"model.init_from": "@policy", **NEW}, {"model.lora_rank": "init_from"}),
    "a prepared folder": ("fit", DPO, {"data.prepared": "@prepared"}, {"data.max_length": "prepared folder"}),
    "a checkpoint and a prepared folder": (
        "fit",
        RewardModel,
        {"ckpt_path": "@reward", "data.prepared": "@prepared"},
        {"data.train_data": "prepared folder", "data.max_length": "checkpoint"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_python_and_the_command_line_give_the_same_options_from_the_same_sources(cli, stored, case):
    command, model, given, expected = CASES[case]
    given = {k: str(stored / v[1:]) if str(v).startswith("@") else v for k, v in given.items()}
    flags = [f"--{name}={value}" for name, value in given.items()] + ["--trainer.default_root_dir=run"]
    flags += [f"--trainer.callbacks+={__name__}.Note", "--trainer.max_epochs=2"]
    cli(command, "--data=PreferenceDM", f"--model={model.__name__}", *flags)
    of_command, Note.found = Note.found, None

    data, module = ({k[len(part) :]: v for k, v in given.items() if k.startswith(part)} for part in ("data.", "model."))
    run = getattr(trainer(callbacks=[Note()], max_epochs=2), command)
    run(model(**module), datamodule=PreferenceDM(**data), ckpt_path=given.get("ckpt_path"))
    assert Note.found == of_command
    assert {name: of_command[name][1] for name in expected} == expected


def test_the_readmes_python_run_gives_the_weights_of_its_command(cli, shallow):
    (code,) = re.findall(r"`(Trainer\(.*\)\.fit\(.*\))`", (ROOT / "README.md").read_text())
    write_jsonl("pairs.jsonl", pairs(40))
    names = {"Trainer": Trainer, "DPO": lambda: module, "PreferenceDM": lambda **more: PreferenceDM(shallow, **more)}
    module = DPO()
    exec(code, names)
    cli(
        "fit", "--data=PreferenceDM", "--data.train_data=pairs.jsonl", f"--data.model_name={shallow}", "--ckpt_path=run"
    )
    assert max(metric("run", "train/grad_norm")) > 1 and SMOL not in code
    assert distance(module.state_dict(), torch.load("run/last.ckpt")["state_dict"]) == 0


def test_a_run_that_was_not_clipped_resumes_so_and_0_or_null_turns_clipping_off(cli, shallow):
    def weights(ckpt_path=None, **options):
        fit(module := DPO(lr=1e-2, beta=1), PreferenceDM(shallow, "a.jsonl"), ckpt_path=ckpt_path, **options)
        return module

    flags = [*pair_flags(shallow, 40), "--model.lr=1e-2", "--model.beta=1", "--trainer.gradient_clip_val=null"]
    cli("fit", *flags, "--ckpt_path=run")
    whole = weights(gradient_clip_val=0).state_dict()
    assert distance(torch.load("run/last.ckpt")["state_dict"], whole) == 0 < distance(weights().state_dict(), whole)
    weights(gradient_clip_val=0, max_steps=2).trainer.save_checkpoint("two.ckpt")
    saved = torch.load("two.ckpt")
    saved["packlight"]["trainer"]["gradient_clip_val"] = None  # As a Python run of an earlier release has it.
    torch.save(saved, "two.ckpt")
    assert distance(weights("two.ckpt").state_dict(), whole) == 0


def test_last_is_the_checkpoint_in_the_runs_folder(cli, shallow):
    def objects():
        return {"model": DPO(lr=1e-2), "datamodule": PreferenceDM(shallow, "a.jsonl", predict_data="a.jsonl")}

    flags = [*pair_flags(shallow, 40), "--model.lr=1e-2", "--ckpt_path=run"]
    for call in (trainer(default_root_dir="run").predict, trainer(default_root_dir="run").validate):
        with pytest.raises(PacklightError, match="no run's folder that has a last"):
            call(**objects(), ckpt_path="last")
    assert "no run's folder that has a last" in cli("test", *flags, fails=True)
    assert len(fit(*objects().values(), ckpt_path="last", default_root_dir="fresh").rows) == 5

    cli("fit", *flags, "--trainer.max_steps=2")
    shutil.copytree("run", "copy")
    assert len(fit(*objects().values(), ckpt_path="last", default_root_dir="copy").rows) == 3
    cli("predict", "--ckpt_path=last", "--trainer.default_root_dir=run", "--data.predict_data=a.jsonl")
    found = [line for lines in trainer(default_root_dir="run").predict(**objects(), ckpt_path="last") for line in lines]
    expected = [line["chosen_logprob"] for line in read_jsonl("predictions.jsonl")]
    assert [line["chosen_logprob"] for line in sorted(found, key=lambda line: line["row"])] == pytest.approx(expected)
    cli("fit", *flags)
    assert len(metric("run", "train/loss")) == 5 and DPO.load_from_checkpoint("run").hparams.lr == 1e-2


def test_last_still_finds_what_lightnings_own_callback_has_saved(shallow):
    def steps(**options):
        saver, data = ModelCheckpoint("saved", save_last=True), PreferenceDM(shallow, pairs(40))
        return len(fit(DPO(), data, [saver], "last", enable_checkpointing=True, **options).rows)

    assert (steps(), steps(max_epochs=3)) == (5, 10)


def test_a_name_that_is_no_run_is_not_taken_for_a_new_one(cli, shallow):
    flags = pair_flags(shallow, 4)
    assert "Give it as --data.model_name" in cli("fit", *flags, "--ckpt_path", shallow, fails=True)
    assert "cannot be read as a checkpoint" in cli("fit", *flags, "--ckpt_path=run/last.ckp", fails=True)
    assert "no run's folder" in cli("fit", *flags, "--ckpt_path=old", "--trainer.default_root_dir=new", fails=True)


class Scaled(DPO):
    built = 0

    def __init__(self, factor: float = 1.0, beta: float = 0.1, **kwargs):
        super().__init__(beta=2 * beta, **kwargs)
        Scaled.built += 1
        self.scale = 3 * factor

    def outcome(self, batch):
        found = super().outcome(batch)
        found.losses = found.losses * self.scale
        return found


def test_no_constructor_runs_twice_and_what_it_would_derive_comes_from_the_stored_run(cli, shallow, monkeypatch):
    write_jsonl("val.jsonl", pairs(4, 1))
    flags = [f"--model={__name__}.Scaled", "--model.factor=2", "--model.beta=0.4", "--model.lr=1e-2"]
    Scaled.built = 0
    cli("fit", *pair_flags(shallow, 8), *flags, "--data.val_data=val.jsonl", "--ckpt_path=run")
    cli("export", "--ckpt_path=run", "--output=out")
    (expected,) = metric("run", "val/loss")
    assert validate(Scaled(), PreferenceDM("out", val_data="val.jsonl"))["loss"] == pytest.approx(expected, rel=1e-4)
    (found,) = trainer().validate(module := Scaled(), PreferenceDM(), ckpt_path="run", verbose=False)
    assert found["val/loss"] == pytest.approx(expected, rel=1e-4) and Scaled.built == 4

    fit(module := Scaled(), PreferenceDM(), ckpt_path="run", max_epochs=2)
    module.trainer.save_checkpoint("more.ckpt")
    again = Scaled.load_from_checkpoint("more.ckpt")
    assert (again.scale, again.hparams.beta) == (6, 0.8)
    with pytest.raises(PacklightError, match=r"trained with beta=0\.4, and Scaled has been built with the default"):
        validate(Scaled(factor=5), PreferenceDM("out", val_data="val.jsonl"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("elsewhere").absolute()))
    with pytest.raises(PacklightError, match=r"trained with beta=0\.4, factor=2\.0"):
        validate(Scaled(), PreferenceDM("out", val_data="val.jsonl"))


def test_an_option_that_a_program_has_assigned_is_not_replaced_by_a_checkpoints(shallow):
    fit(module := DPO(lr=1e-2), PreferenceDM(shallow, write_jsonl("a.jsonl", pairs(8))))
    module.trainer.save_checkpoint("a.ckpt")
    module = DPO()
    module.hparams.lr = 0.5
    fit(module, PreferenceDM(), ckpt_path="a.ckpt", max_epochs=2)
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == 0.5


def test_a_trained_module_is_evaluated_on_the_text_that_it_was_trained_on(stored):
    rows = str(stored / "new.jsonl")
    (expected,) = trainer().validate(RewardModel(), PreferenceDM(val_data=rows), ckpt_path=stored / "reward")
    found = validate(RewardModel.load_from_checkpoint(stored / "reward"), data := PreferenceDM(val_data=rows))
    assert found["loss"] == pytest.approx(expected["val/loss"]) and data.hparams.defaults == SYSTEM


@pytest.mark.parametrize("role", ["teacher", "reference"])
def test_a_run_is_not_resumed_against_another_fixed_model(cli, shallow, tiny, role):
    shutil.copytree(tiny, "first")
    task = ["--data=SupervisedDM", "--model=Distill"] if role == "teacher" else ["--data=PreferenceDM"]
    flags = [f"--data.model_name={shallow}", f"--model.{role}_name=first", "--trainer.max_steps=1"]
    cli("fit", *task, *flags, "--ckpt_path=run")
    for other in (shallow, *["null"] * (role == "reference")):
        assert "Cannot resume" in cli("fit", "--ckpt_path=run", f"--model.{role}_name={other}", fails=True)
    shutil.move("first", "moved")
    cli("fit", "--ckpt_path=run", f"--model.{role}_name=moved", "--trainer.max_steps=2")
    assert len(metric("run", "train/loss")) == 2
    if role == "teacher":
        shutil.copytree(shallow, "moved", dirs_exist_ok=True)
        assert "does not have the files of the teacher" in cli("fit", "--ckpt_path=run", fails=True)


def test_the_top_level_help_loads_no_library_and_lists_every_command_and_class():
    code = "import sys, atexit, tasks.cli; atexit.register(lambda: print('torch' in sys.modules)); tasks.cli.main()"
    text = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, cwd=ROOT).stdout
    words = " ".join(text.split())
    assert words.endswith("False") and all(f" {name} {summary}" in words for name, summary in COMMANDS.items())
    assert {name for name in vars(Commands) if name.isalpha() and name != "table"} == COMMANDS.keys() - {
        "fit",
        "compare",
    }
    for name, cls in (data_classes() | model_classes()).items():
        models = f" [{', '.join(cls.models)}]" if hasattr(cls, "models") else ""
        assert f" {name} {cls.__doc__.splitlines()[0]}{models}" in words


@pytest.mark.parametrize("options", [{"ckpt_path": "last", "default_root_dir": "run"}, {"ckpt_path": "run"}])
def test_a_program_that_asks_for_the_last_checkpoint_keeps_it_up_to_date(shallow, options):
    def steps(epochs):
        return len(fit(DPO(), PreferenceDM(shallow, pairs(40)), max_epochs=epochs, **options).rows)

    assert [steps(1), steps(1), steps(3)] == [5, 0, 10] and torch.load("run/last.ckpt")["global_step"] == 15
    fit(DPO(), PreferenceDM(shallow, pairs(40)), ckpt_path="run", default_root_dir="branch", max_epochs=4)
    assert torch.load("run/last.ckpt")["global_step"] == 15
    with pytest.raises(PacklightError, match="no run's folder"):
        fit(DPO(), PreferenceDM(shallow, pairs(40)), ckpt_path="typo", default_root_dir="branch")
    shutil.copy("run/last.ckpt", "run/last-v1.ckpt")
    with pytest.raises(PacklightError, match="Several runs have saved in"):
        fit(DPO(), PreferenceDM(shallow, pairs(40)), ckpt_path="last", default_root_dir="run")


def test_a_resumed_program_clips_by_value_if_its_run_did(cli, shallow):
    flags = [*pair_flags(shallow, 40), "--trainer.gradient_clip_val=1e-3", "--trainer.gradient_clip_algorithm=value"]
    cli("fit", *flags, "--ckpt_path=whole")
    cli("fit", *flags, "--ckpt_path=part", "--trainer.max_steps=2")
    for steps in (3, 5):
        fit(module := DPO(), PreferenceDM(), ckpt_path="part", max_steps=steps)
    assert distance(module.state_dict(), torch.load("whole/last.ckpt")["state_dict"]) == 0


class WithModules(RewardModel):
    def __init__(self, margin: float = 1.0, scale: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.hinge = scale, torch.nn.MarginRankingLoss(margin)


class PassingOn(WithModules):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


@pytest.mark.parametrize("cls", [WithModules, PassingOn])
def test_a_torch_module_that_was_built_from_another_argument_is_refused_and_an_unrelated_one_is_not(shallow, cls):
    for name, options in {"scaled": {"scale": 3.0}, "wide": {"margin": 3.0}}.items():
        fit(cls(**options), PreferenceDM(shallow, pairs(2), write_jsonl("val.jsonl", pairs(2, 1))), ckpt_path=name)
    trainer().validate(module := cls(), PreferenceDM(), ckpt_path="scaled", verbose=False)
    assert module.scale == 3 and module.hinge.margin == 1
    with pytest.raises(PacklightError, match=r"trained with margin=3\.0"):
        trainer().validate(cls(), PreferenceDM(), ckpt_path="wide")


def test_a_datamodule_that_has_trained_one_model_takes_the_options_of_another_that_it_evaluates(stored, shallow):
    rows, module = str(stored / "new.jsonl"), RewardModel.load_from_checkpoint(stored / "reward")
    fit(RewardModel(), data := PreferenceDM(shallow, pairs(4), rows))
    assert validate(module, data) == pytest.approx(validate(module, PreferenceDM(val_data=rows)), nan_ok=True)
