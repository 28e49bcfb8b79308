"""`prepare`, and training from its folder."""

import json
import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from datamodules import PacklightError, PreferenceDM, SupervisedDM
from datamodules.preparing.prepared_folder import PreparedFolder, _checksum
from datamodules.preparing.splits import Splits
from packlight.rank_logging import Log
from tasks import DPO
from tests.cli.flags import LAST, RUN, task_flags
from tests.distributed.processes import TRAIN, Process, free_port, run, two_ranks
from tests.helpers import (
    GPT2,
    ROOT,
    TEMPLATES,
    fit,
    groups,
    metric,
    pairs,
    read_jsonl,
    rollouts,
    save_tiny,
    write_jsonl,
)
from tests.scale.test_files import shards
from tests.tasks_table import OTHER_PAIRINGS, TASKS


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("task", [*TASKS, *OTHER_PAIRINGS])
@pytest.mark.sampled(1)
def test_a_moved_folder_trains_along_the_same_curve_with_no_sources_and_no_cache(cli, shallow, task):
    data_class, model_class, make = (TASKS | OTHER_PAIRINGS)[task]
    rows = make()
    shards(rows, [5, 9]), write_jsonl("test.jsonl", rows[-2:] if task in TASKS else rows)
    classes = ["--data", data_class.__name__, "--model", model_class.__name__]
    data = [
        "--data.model_name",
        shallow,
        "--data.train_data=shards",
        "--data.test_data=test.jsonl",
        "--data.val_fraction=0.2",
    ]
    data += ["--data.cache_dir=cache", "--data.deduplicate=true", *["--data.overlap=allow"] * (task not in TASKS)]
    training = ["--model.lr=1e-2", "--data.batch_size=4", *["--model.max_new_tokens=3"] * (task == "gsm8k")]
    cli("fit", *classes, *data, *training, "--trainer.default_root_dir=direct")
    expected = cli("test", "--ckpt_path=direct/last.ckpt", "--trainer.enable_progress_bar=false")
    cli("prepare", *classes, *data, "--output=out")
    shutil.move("out", "moved"), shutil.rmtree("shards"), shutil.rmtree("cache"), os.remove("test.jsonl")
    before = contents("moved")
    cli("fit", *classes[2:], "--data.prepared=moved", "--data.cache_dir=new", *training, *RUN, "--trainer.max_steps=1")
    assert contents("moved") == before
    shutil.move("moved", "again")
    cli("fit", *LAST, "--data.prepared=again")
    assert [metric("run", name) for name in ("train/loss", "val/loss")] == [
        metric("direct", name) for name in ("train/loss", "val/loss")
    ]
    assert cli("test", *LAST, "--trainer.enable_progress_bar=false") == expected


@pytest.fixture
def folder(cli, shallow):
    mix = [{"path": write_jsonl("a.jsonl", pairs(8)), "token_share": 0.8}, write_jsonl("b.jsonl", pairs(8, 1))]
    options = [
        "--data.max_length=90",
        "--data.defaults={system: Be brief.}",
        "--data.relabel={margin: {N/A: null, 7: null}}",
    ]
    cli("prepare", *task_flags("dpo", shallow), f"--data.train_data={json.dumps(mix)}", *options, "--output=out")
    return {
        "train_data": mix,
        "max_length": 90,
        "defaults": {"system": "Be brief."},
        "relabel": {"margin": {"N/A": None, 7: None}},
    }


def test_python_takes_the_options_from_the_folder_too(shallow, folder):
    data = PreferenceDM(prepared=Path("out"), relabel=folder["relabel"])
    assert fit(DPO(lr=1e-2), data).losses == fit(DPO(lr=1e-2), PreferenceDM(shallow, **folder)).losses
    assert data.base_options.max_length == 90 and data.inspect() == PreferenceDM(shallow, **folder).inspect()


def test_a_checkpoint_predicts_without_its_folder_and_other_rows_may_be_evaluated(cli, folder, log):
    cli("fit", "--data.prepared=out", "--data.val_data", write_jsonl("val.jsonl", pairs(2)), *RUN)
    assert "dropped (also_in_evaluation)" in log.text and metric("run", "val/examples") == [2]
    shutil.rmtree("out")
    cli("predict", *LAST, "--data.predict_data=a.jsonl", "--data.relabel=null")
    cli("export", *LAST, "--output=export")
    assert len(read_jsonl("predictions.jsonl")) == 8 and "out is missing" in cli("fit", *LAST, fails=True)


def test_another_option_task_or_tokenizer_is_refused_and_another_model_is_not(cli, folder, tokenizer):
    other = save_tiny("other", AutoTokenizer.from_pretrained(GPT2), hidden_size=8, num_hidden_layers=1)
    for flag, message in {
        "--data.max_length=80": "max_length 90, and this run has 80",
        "--data.val_fraction=0.5": "val_fraction",
        f"--data.chat_template={TEMPLATES / 'qwen3.jinja'}": "chat_template",
        "--data=SupervisedDM": "prepared for datamodules.PreferenceDM",
        f"--data.model_name={other}": "with the tokenizer of",
        "--data.train_data=a.jsonl": "takes the place of train_data",
    }.items():
        assert message in cli("fit", "--data.prepared=out", flag, fails=True)
    assert "--data.prepared" in cli(
        "fit", "--data=PreferenceDM", "--data.train_data=out", "--data.model_name", other, fails=True
    )
    cli(
        "fit",
        "--data.prepared=out",
        "--data.model_name",
        save_tiny("larger", tokenizer),
        "--model=RewardModel",
        "--data.max_length=90",
        *RUN,
    )
    assert metric("run", "train/loss")


def test_a_folder_that_lacks_any_file_or_has_a_changed_bit_is_refused(folder):
    sound = PreferenceDM(prepared="out")
    tokenization, options = sound.tokenization, sound.base_options  # Loading the tokenizer would take most of the time.
    for file in (file for file in Path("out").rglob("*") if file.is_file()):
        whole = file.read_bytes()
        for damaged in (
            None,
            whole[:-1] if whole else b"a",
            whole[: len(whole) // 2] + b"~" + whole[len(whole) // 2 + 1 :],
        ):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(PacklightError, match="incomplete or damaged"):
                Splits({}, options, tokenization, PreferenceDM.dataset_class, {}, Log())["train"]
        file.write_bytes(whole)
    Path("out/prepared.json").write_text('{"format_version": 99}')
    with pytest.raises(PacklightError, match="Upgrade packlight"):
        SupervisedDM(ROOT / "tests/fixtures/format-1/model", prepared="out").train_dataloader()


def test_an_earlier_folder_gives_way_only_if_nothing_is_lost(cli, shallow):
    flags = ["prepare", *task_flags("dpo", shallow), "--data.train_data", shards(pairs(9), [4]), "--output=out"]
    cli(*flags)
    write_jsonl("shards/more.jsonl", pairs(3, 1))
    cli(*flags)
    before = contents("out")
    os.remove("shards/00.jsonl")
    assert "--overwrite true" in cli(*flags, fails=True) and contents("out") == before
    cli(*flags, "--overwrite")
    assert len(PreferenceDM(prepared="out").prepared_splits["train"].rows) == 8
    mix = ["--data.train_data=[{path: shards, weight: 2}]"]
    assert "--overwrite true" in cli(*flags, *mix, fails=True)
    os.makedirs("own/train")
    assert "is not empty" in cli(
        *flags,
        "--data.train_data",
        write_jsonl("own/train/values.jsonl", pairs(2)),
        "--output=own",
        "--overwrite",
        fails=True,
    )
    for _ in range(2):
        cli(*flags, "--output=shards/inside")
    assert "is not empty" in cli(*flags, "--output=shards", "--overwrite", fails=True)


def test_the_config_of_the_folder_may_be_given_with_it(cli, shallow):
    Path("mix.yaml").write_text(
        f"data: {{class_path: datamodules.PreferenceDM, init_args: {{model_name: {shallow}, train_data: a.jsonl}}}}"
    )
    write_jsonl("a.jsonl", pairs(4))
    cli("prepare", "--config=mix.yaml", "--output=out")
    os.remove("a.jsonl")
    cli("fit", "--config=mix.yaml", "--data.prepared=out", *RUN)
    assert metric("run", "train/examples") == [4]


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_folder_of_each_format_trains_along_its_curve(cli, version):
    stored = ROOT / f"tests/release/prepared-{version}"
    cli(
        "fit",
        "--data.prepared",
        stored / "folder",
        "--data.model_name",
        ROOT / "tests/fixtures/format-1/model",
        "--model.lr=1e-2",
        "--data.batch_size=4",
        *RUN,
    )
    for name, values in json.loads((stored / "curve.json").read_text()).items():
        assert metric("run", name) == pytest.approx(values, abs=1e-4)


def test_one_rank_and_two_give_the_same_folder_also_after_a_kill(cli, shallow):
    (
        shards(pairs(3000), range(100, 3000, 100)),
        shards(rollouts(groups(4)) + rollouts(groups(9, 1)), [5, 14, 30], "runs"),
    )
    flags = ["prepare", *task_flags("dpo", shallow), "--data.train_data=shards"]
    cli(*flags, "--output=one", "--data.cache_dir=alone")
    flags += ["--output=two", "--data.cache_dir=cache"]
    with Process(TRAIN, *flags) as first:
        first.wait_until(lambda: len(list(Path("cache").glob("[!.]*/checksums.json"))) > 2)
        os.killpg(first.process.pid, signal.SIGKILL)
    with two_ranks(TRAIN, *flags) as ranks:
        ranks[0].wait_until(lambda: "are prepared already" in ranks[0].output())
        done = int(ranks[0].output().partition(" of 30 files")[0].split()[-1])
    assert contents("two") == contents("one") and 2 < done < 30

    flags = ["prepare", *task_flags("grpo", shallow), "--data.train_data=runs", "--data.val_fraction=0.3"]
    cli(*flags, "--output=groups")
    slurm = {"SLURM_NTASKS": "2", "SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port()), "SLURM_JOB_NAME": "a"}
    slurm |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    with ExitStack() as stack:  # These ranks have no cache in common.
        places = [{"SLURM_PROCID": n, "SLURM_NODEID": n, "SLURM_LOCALID": "0"} for n in "01"]
        ranks = [
            stack.enter_context(
                Process(TRAIN, *flags, "--output=slurm", f"--data.cache_dir=own{at}", env=slurm | place)
            )
            for at, place in enumerate(places)
        ]
        assert "on rank 1" in "".join(rank.finish() for rank in ranks)
    assert contents("slurm") == contents("groups")


def test_a_batch_script_without_srun_prepares_alone(cli, shallow, monkeypatch):
    flags = ["prepare", *task_flags("dpo", shallow), f"--data.train_data={write_jsonl('a.jsonl', pairs(6))}"]
    cli(*flags, "--output=plain")
    for name, value in {"NTASKS": "4", "PROCID": "0", "LOCALID": "0", "JOB_ID": "7", "NODELIST": "127.0.0.1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("torch.distributed.rendezvous", lambda *_, **__: pytest.fail("It waits for other ranks."))
    cli(*flags, "--output=batch")
    assert contents("batch") == contents("plain")


def test_a_bad_row_on_any_rank_ends_them_all_with_its_line(shallow):
    shards([*pairs(7), {}], [5])
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    words = (
        TRAIN,
        "prepare",
        *task_flags("dpo", shallow),
        "--data.train_data=shards",
        "--output=out",
        "--data.cache_dir=cache",
    )
    with Process(*words, env=env | {"RANK": "1", "LOCAL_RANK": "1"}) as second:
        assert "01.jsonl, line 3" in run(*words, env=env | {"RANK": "0", "LOCAL_RANK": "0"}, status=1)
        second.finish(1)
    assert not Path("out").exists()


def prepare_pairs(cli, name, count, *flags):
    rows = write_jsonl("rows.jsonl", pairs(count))
    data = ["--data=PreferenceDM", f"--data.model_name={name}", f"--data.train_data={rows}", "--data.overlap=allow"]
    cli("prepare", *data, f"--data.test_data={rows}", "--output=out", "--overwrite=true", *flags)


@pytest.mark.parametrize("records_merges", [True, False])
def test_a_tokenizer_with_the_same_vocabulary_and_other_merges_is_refused(cli, shallow, records_merges):
    prepare_pairs(cli, shallow, 4)
    if not records_merges:  # As in format 1.
        manifest = PreparedFolder("out").manifest
        del manifest["tokenizer"]["tokenizer's merges"]
        Path("out/prepared.json").write_text(json.dumps(manifest | {"checksum": _checksum(manifest)}))
    shutil.copytree(shallow, "other")
    assert len(PreferenceDM("other", prepared="out").dataset("train")) == 4
    definition = json.loads(Path("other/tokenizer.json").read_text())
    definition["model"]["merges"].pop()
    Path("other/tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(PacklightError, match="prepared with the tokenizer's merges of"):
        PreferenceDM("other", prepared="out").dataset("train")


def test_a_folder_that_is_replaced_during_a_run_is_not_read(cli, shallow):
    prepare_pairs(cli, shallow, 4)
    fit(module := DPO(), data := PreferenceDM(prepared="out"))
    prepare_pairs(cli, shallow, 4)
    assert module.trainer.test(module, data, verbose=False)[0]["test/examples"] == 4
    for flags in ([], ["--data.val_fraction=0.2"]):
        prepare_pairs(cli, shallow, 6, *flags)
        with pytest.raises(PacklightError, match="replaced or changed since this run first read it"):
            module.trainer.test(module, data)


def test_exclude_is_compared_by_its_content_if_it_is_given(cli, shallow):
    write_jsonl("bench.jsonl", [{"prompt": pairs(1)[0]["prompt"]}])
    prepare_pairs(cli, shallow, 4, "--data.exclude=bench.jsonl")
    shutil.copy("bench.jsonl", "copy.jsonl")
    write_jsonl("bench.jsonl", [{"prompt": row["prompt"]} for row in pairs(2)])
    assert "present content of exclude" in cli("fit", "--data.prepared=out", "--data.exclude=bench.jsonl", fails=True)
    cli("fit", "--data.prepared=out", *RUN)
    cli("fit", "--config=run/config.yaml", *LAST)
    assert len(PreferenceDM(prepared="out", exclude="copy.jsonl").dataset("train")) == 3
    Path("bench.jsonl").unlink()
    assert len(PreferenceDM(prepared="out", exclude="bench.jsonl").dataset("train")) == 3


def test_a_folder_survives_a_kill_between_the_two_renames(cli, shallow):
    prepare_pairs(cli, shallow, 4)
    Path("killed.py").write_text(
        "import os, pathlib, tasks.cli\n"
        "rename = pathlib.Path.rename\n"
        "pathlib.Path.rename = lambda a, b: os._exit(0) if pathlib.Path(b).name == 'out' else rename(a, b)\n"
        "tasks.cli.main()\n"
    )
    flags = ["--data=PreferenceDM", f"--data.model_name={shallow}", "--output=out"]
    flags += [f"--data.train_data={write_jsonl('more.jsonl', pairs(6))}"]
    for _ in range(2):
        run("killed.py", "prepare", *flags, "--overwrite=true")
        assert not Path("out").exists() and len(PreferenceDM(prepared="out").dataset("train")) == 4
    assert "prepared from other files" in cli("prepare", *flags, fails=True)
    cli("prepare", *flags, "--overwrite=true")
    assert len(PreferenceDM(prepared="out").dataset("train")) == 6 and not list(Path().glob(".out*"))
