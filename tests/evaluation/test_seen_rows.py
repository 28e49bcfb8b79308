"""Labels are coin flips, so a figure above chance can only come from rows that the weights were trained on."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from datamodules import PreferenceDM
from tasks import RewardModel
from tasks.cli import main
from tests.helpers import fit, metric, phrase, trainer, validate, write_jsonl

SEEN, FRESH = 48, 24


def coin_flips(count, seed):
    rng = random.Random(seed)
    return [
        {
            "prompt": f"Row {seed} {at}",
            "chosen": phrase(rng, 3, 3),
            "rejected": phrase(rng, 4, 4),
            "user": f"{seed}-{at}",
        }
        for at in range(count)
    ]


def flipped(rows, seed=0):
    rng = random.Random(seed)
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} if rng.random() < 0.5 else row for row in rows]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    """A reward model that has learned its rows by heart, with its export and its adapter."""
    folder = tmp_path_factory.mktemp("seen")
    seen, fresh = flipped(coin_flips(SEEN, 0)), flipped(coin_flips(FRESH, 1), 1)
    for name, rows in {"seen": seen, "fresh": fresh, "mixed": seen + fresh}.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    flags = ["--data=PreferenceDM", "--model=RewardModel", f"--data.model_name={tiny}", "--data.val_fraction=0"]
    flags += [
        f"--data.train_data={folder}/seen.jsonl",
        "--model.lora_rank=8",
        "--model.lr=1e-2",
        "--data.batch_size=48",
    ]
    main(["fit", *flags, "--trainer.max_epochs=40", "--trainer.accelerator=cpu", f"--ckpt_path={folder}/run"])
    for name in ("export", "adapter"):
        flags = [f"--output={folder / name}", f"--adapter={name == 'adapter'}", f"--data.cache_dir={folder}/cache"]
        main(["export", f"--ckpt_path={folder}/run", *flags])
    return folder


def arrivals(run):
    return {
        "checkpoint": {"ckpt_path": run / "run/last.ckpt"},
        "folder": {"ckpt_path": run / "run"},
        "export": {"data.model_name": run / "export"},
        "adapter": {"data.model_name": run / "adapter"},
        "init_from": {"model.init_from": run / "run"},
    }


def results(cli, given, rows, *flags):
    given = [f"--{name}={value}" for name, value in given.items()]
    said = cli(
        "test",
        "--data=PreferenceDM",
        "--model=RewardModel",
        *given,
        f"--data.test_data={rows}",
        *flags,
        "--results=r.json",
    )
    return json.loads(Path("r.json").read_text()) | {"said": said}


@pytest.mark.parametrize("arrival", ["checkpoint", "folder", "export", "adapter", "init_from"])
@pytest.mark.sampled(1)
def test_the_headline_of_test_is_that_of_the_unseen_rows_alone(cli, run, arrival):
    given = arrivals(run)[arrival]
    fresh, mixed, seen = (results(cli, given, run / f"{name}.jsonl") for name in ("fresh", "mixed", "seen"))
    assert mixed["examples"] == FRESH and "(all unseen)" in mixed["said"]
    assert mixed["metrics"] == {name: pytest.approx(figure, abs=1e-3) for name, figure in fresh["metrics"].items()}
    assert mixed["subsets"]["seen_in_training"]["metrics"]["accuracy"]["value"] > 0.95
    assert fresh["metrics"]["accuracy"]["value"] < 0.8 and seen["metrics"] == {} and "overlap allow" in seen["said"]
    assert results(cli, given, run / "mixed.jsonl", "--data.overlap=allow")["examples"] == SEEN + FRESH

    data, module = ({k[len(p) :]: v for k, v in given.items() if k.startswith(p)} for p in ("data.", "model."))
    data = PreferenceDM(test_data=run / "mixed.jsonl", **data)
    (logged,) = trainer().test(RewardModel(**module), data, ckpt_path=given.get("ckpt_path"), verbose=False)
    for name in ("accuracy", "loss", "calibration_error"):
        assert logged[f"test/{name}"] == pytest.approx(fresh["metrics"][name]["value"], abs=1e-3)


def answer(cli, first, second, rows, *flags):
    found = json.loads(
        cli("compare", "--first", first, "--second", second, f"--data.test_data={rows}", *flags, "--json")
    )
    return found["answer"]["verdict"], found["examples"]


@pytest.mark.parametrize("second", ["run", "export", "adapter"])
@pytest.mark.sampled(1)
def test_no_plain_verdict_comes_from_training_rows(cli, run, tiny, second, monkeypatch):
    mixed = cli, tiny, run / second, run / "mixed.jsonl"
    assert answer(*mixed, "--data.cache_dir=another") == ("no clear difference", FRESH)
    assert answer(*mixed[:3], run / "seen.jsonl") == ("better on training rows", SEEN)
    assert answer(*mixed, "--data.overlap=allow") == ("better", SEEN + FRESH)
    if second != "run":
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another machine").absolute()))
        assert answer(*mixed) == ("better, perhaps on training rows", SEEN + FRESH)
        assert "on record here" in results(cli, {"data.model_name": run / second}, run / "mixed.jsonl")["notes"][0]


@pytest.mark.parametrize("start", ["init_from", "export", "adapter"])
@pytest.mark.sampled(1)
def test_a_second_stage_is_not_validated_on_the_rows_of_the_first(cli, run, tiny, start, log):
    given = {"data.model_name": tiny, "model.lora_rank": 8} | arrivals(run)[start]
    flags = ["--data=PreferenceDM", "--model=RewardModel", *(f"--{name}={value}" for name, value in given.items())]
    flags += ["--data.val_fraction=0.25", "--model.lr=0"]
    cli("fit", *flags, f"--data.train_data={run}/seen.jsonl", "--ckpt_path=none")
    assert "val/" not in Path("none/metrics.csv").read_text() and "so there is no validation" in log.text
    cli("fit", *flags, f"--data.train_data={run}/seen.jsonl", "--data.overlap=allow", "--ckpt_path=allowed")
    assert metric("allowed", "val/accuracy")[0] > 0.9

    others = write_jsonl("others.jsonl", coin_flips(16, 2))
    flags += [f"--data.train_data={others}", f"--data.val_data={run}/mixed.jsonl"]
    cli("fit", *flags, "--ckpt_path=second", "--trainer.max_steps=1")
    assert metric("second", "val/examples") == [FRESH]
    cli("fit", "--ckpt_path=second", "--trainer.max_epochs=2")
    assert metric("second", "val/examples") == [FRESH, FRESH]
    cli("export", "--ckpt_path=second", "--output=second/model")
    assert results(cli, {"data.model_name": "second/model"}, run / "mixed.jsonl")["examples"] == FRESH


def test_a_second_fit_of_a_module_in_memory_and_a_stage_whose_start_has_lost_its_rows(cli, run, tiny, monkeypatch):
    fit(module := RewardModel(), PreferenceDM(tiny, run / "seen.jsonl", val_fraction=0))
    fit(module, PreferenceDM(tiny, coin_flips(8, 2), run / "mixed.jsonl"))
    assert module.trainer.callback_metrics["val/examples"] == FRESH
    assert validate(module, PreferenceDM(tiny, val_data=run / "mixed.jsonl"))["examples"] == FRESH

    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another machine").absolute()))
    fit(module := RewardModel(), PreferenceDM(run / "export", coin_flips(8, 2)))
    module.trainer.save_checkpoint("later.ckpt")
    assert answer(cli, tiny, "later.ckpt", run / "mixed.jsonl")[0] == "better, perhaps on training rows"


def test_an_export_knows_its_rows_by_the_column_that_its_run_held_out_by(cli, run, tiny):
    fit(module := RewardModel(), PreferenceDM(tiny, run / "seen.jsonl", val_fraction=0, holdout_by="user"))
    module.export("out")
    rows = [row | {"user": f"0-{at}"} for at, row in enumerate(coin_flips(3, 5))] + coin_flips(2, 6)
    assert results(cli, {"data.model_name": "out"}, write_jsonl("rows.jsonl", rows))["examples"] == 2
    assert "holdout_by" not in Path("out/config.json").read_text()


def test_a_model_with_its_head_tripled_is_not_better_than_itself(cli, run):
    saved = torch.load(run / "run/last.ckpt")
    for name in (name for name in saved["state_dict"] if "score" in name):
        saved["state_dict"][name] *= 3
    torch.save(saved, "tripled.ckpt")
    rows = f"--data.test_data={run}/seen.jsonl", "--data.overlap=allow"
    found = json.loads(cli("compare", "--first", run / "run", "--second=tripled.ckpt", *rows, "--json"))
    assert found["answer"] == {"metric": "accuracy", "verdict": "no clear difference"}
    assert found["metrics"]["margin"]["verdict"] == "higher"
    assert cli("compare", "--first", run / "run", "--second=tripled.ckpt", *rows).startswith(
        "There is no clear difference"
    )


def test_the_hashes_are_in_no_published_file_and_follow_a_copy(cli, run):
    hashes = torch.load(run / "run/last.ckpt")["packlight"]["trained_on"]
    assert "trained_on" not in (run / "export/config.json").read_text() + (run / "adapter/packlight.json").read_text()
    assert not any(hashes[:8] in file.read_bytes() for file in (run / "export").iterdir())
    assert not list((run / "cache").glob("exports"))
    shutil.copytree(run / "export", "copy")
    assert results(cli, {"data.model_name": "copy"}, run / "mixed.jsonl")["examples"] == FRESH


class OwnLoaders(PreferenceDM):
    def val_dataloader(self):
        return DataLoader(self.dataset("val"), 7, collate_fn=self.collator("val"))


def test_a_loader_of_ones_own_leaves_the_seen_rows_out(run):
    expected = validate(RewardModel(), PreferenceDM(run / "export", val_data=run / "fresh.jsonl"))
    found = validate(RewardModel(), OwnLoaders(run / "export", val_data=run / "mixed.jsonl"))
    assert found == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_rows_that_are_held_out_by_a_column_count_although_they_share_prompts(cli, tiny):
    rows = [row | {"prompt": f"Question {at % 6}", "user": at // 6} for at, row in enumerate(coin_flips(60, 3))]
    flags = ["--config=reward", f"--data.model_name={tiny}", f"--data.train_data={write_jsonl('users.jsonl', rows)}"]
    flags += ["--data.holdout_by=user", "--data.val_fraction=0.2"]
    cli("fit", *flags, "--config=best", "--trainer.max_epochs=1", "--ckpt_path=first")
    cli("fit", *flags, "--model.init_from=first", "--ckpt_path=second")
    cli("export", "--ckpt_path=second", "--output=out")
    assert metric("first", "val/examples") == metric("second", "val/examples") == [12]
    data = PreferenceDM("out", "users.jsonl", val_fraction=0.2)
    assert validate(RewardModel(), data)["examples"] == 12


def test_held_out_rows_of_an_earlier_stage_stay_seen_and_a_monitor_is_refused_at_once(cli, run):
    flags = [f"--data.model_name={run}/export", "--data.val_fraction=0.25"]
    assert "all validation rows overlap" in cli(
        "fit", *flags, f"--data.train_data={run}/seen.jsonl", "--config=best", fails=True
    )
    cli("fit", *flags, f"--data.train_data={run}/mixed.jsonl", "--ckpt_path=second")
    (count,) = metric("second", "val/examples")
    assert 0 < count < 18 and "those are not validated on" in Path("second/report.html").read_text()
    cli("fit", "--ckpt_path=second", "--trainer.max_epochs=2")
    cli("validate", "--ckpt_path=second", "--trainer.default_root_dir=second")
    assert metric("second", "val/examples") == [count] * 3


def test_a_run_of_the_third_release_that_started_from_an_export_does_not_know_all_its_rows(cli, run, tiny, monkeypatch):
    rows = write_jsonl("others.jsonl", coin_flips(8, 2))
    cli("fit", f"--data.model_name={run}/export", f"--data.train_data={rows}", "--model.lr=0", "--ckpt_path=second")
    saved = torch.load("second/last.ckpt")
    for part in (saved["packlight"], saved["PreferenceDM"]):
        part["format_version"] = 3
    saved["packlight"]["trained_on"] = bytes(8)  # That release had only this run's own rows.
    torch.save(saved, "old.ckpt")
    assert answer(cli, tiny, "old.ckpt", run / "mixed.jsonl") == ("no clear difference", FRESH)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another machine").absolute()))
    assert answer(cli, tiny, "old.ckpt", run / "mixed.jsonl")[0] == "better, perhaps on training rows"
