"""The command line, as users type it."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

import tasks
from tests.cli.flags import LAST, RUN, task_flags
from tests.helpers import ROOT, metric, pair_flags, pairs, read_jsonl, sample, save_classifier, shared, write_jsonl
from tests.tasks_table import TASKS

RESULTS = {
    "dpo": "chosen_logprob",
    "reward": "chosen_reward",
    "inpo": "rejected_logprob",
    "arena": "probabilities",
    "process": "step_scores",
    "critic": "predicted_rating",
    "supervised": "generation",
    "gsm8k": "generation",
    "pretokenized": "logprob",
    "group": "logprobs",
    "grpo": "best",
    "kto": "logprob",
    "rating": "predicted_ratings",
}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.sampled(2)
def test_every_command_works_for_every_task(cli, shallow, task):
    path = write_jsonl("rows.jsonl", TASKS[task][2]()[:11])
    cli(
        "fit",
        *task_flags(task, shallow),
        "--data.train_data",
        path,
        "--data.val_data",
        path,
        "--data.overlap=allow",
        *RUN,
    )
    assert len(metric("run", "train/loss")) == 2 and metric("run", "val/examples") == [11]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"]["init_args"]["train_data"] == path
    cli("validate", *LAST, *RUN, "--data.batch_size", 3)
    first, again = metric("run", "val/loss")
    assert again == pytest.approx(first, rel=1e-4)
    cli("test", *LAST, *RUN, "--data.test_data", path)
    assert metric("run", "test/examples") == [11] and metric(
        "run", "test/exact_match" if task == "gsm8k" else "test/loss"
    )
    cli("predict", *LAST, "--data.predict_data", path, "--output", "out.jsonl")
    for number, (line, row) in enumerate(zip(read_jsonl("out.jsonl"), read_jsonl(path), strict=True)):
        row = {"input_scores" if name == "scores" else name: value for name, value in row.items()}
        assert line.items() >= row.items() and line["row"] == number and RESULTS[task] in line
    assert json.loads(cli("inspect", *LAST, "--json"))["splits"]["train"]["rows"] == 11


def test_predicted_log_probs_of_pairs_serve_as_inpos_previous_iterate(cli, tiny, recwarn):
    path, flags = write_jsonl("a.jsonl", pairs(48)), task_flags("inpo", tiny)
    cli("fit", *flags, "--data.train_data", path, *RUN)
    cli("predict", *LAST, "--data.predict_data", path)
    again = ["--model.init_from=run/last.ckpt", "--model.reference_name", tiny, "--trainer.default_root_dir=next"]
    cli("fit", *flags, "--data.train_data=predictions.jsonl", *again)
    assert metric("next", "train/margin")[0] > metric("run", "train/margin")[0]
    assert not [warning for warning in recwarn if "do not fit" in str(warning.message)]


@pytest.mark.parametrize("config", sorted(file.stem for file in (ROOT / "configs").glob("*.yaml")))
@pytest.mark.sampled(6)
def test_every_config_parses_and_every_sample_loads(cli, config):
    is_overlay = "data:" not in (ROOT / "configs" / f"{config}.yaml").read_text()
    report = json.loads(cli("inspect", *["--config", "reward"] * is_overlay, "--config", config, "--json"))
    assert (
        all(split["examples"] >= split["rows"] > 0 for split in report["splits"].values())
        and len(report["splits"]) == 4
    )


@pytest.mark.parametrize(
    "task, file",
    [
        *(
            (task, f"preference/{file}")
            for task in ("dpo", "reward")
            for file in ("hh_helpful.jsonl", "ultrafeedback.jsonl")
        ),
        ("inpo", "preference/gsm8k_pairs.jsonl"),
        ("dpo", "preference/sharegpt_pairs.json"),
        ("arena", "arena/pandalm.csv"),
        ("process", "process_reward/math_shepherd.jsonl"),
        ("process", "process_reward/prm800k_raw.jsonl"),
        ("process", "process_reward/prm800k_placeholders.json"),
        ("critic", "process_reward/prm800k_raw.jsonl"),
        ("critic", "critic/prm800k_steps.jsonl"),
        ("supervised", "chat/sharegpt_tools.json"),
        ("gsm8k", "gsm8k/test.jsonl"),
    ],
)
@pytest.mark.sampled(1)
def test_real_files_fit_and_predict_as_they_are(cli, shallow, task, file):
    path = shared(f"data/{file}")
    short = ["--data.max_length=128", "--trainer.max_steps=2"]
    cli("fit", *task_flags(task, shallow), "--data.train_data", path, *short, *RUN)
    cli("predict", *LAST, "--data.predict_data", path, "--data.batch_size", 64)
    with open(path, newline="", encoding="utf-8") as source:
        rows = {".csv": csv.DictReader, ".json": json.load, ".jsonl": list}[Path(path).suffix](source)
        assert [RESULTS[task] in line for line in read_jsonl("predictions.jsonl")] == [True for _ in rows]


def test_fit_needs_no_other_flag_and_says_what_comes_next(cli, shallow, log):
    cli("fit", "--data.model_name", shallow, "--data", "PreferenceDM")
    (folder,) = Path("runs").iterdir()
    assert sorted(file.name for file in folder.iterdir()) == ["config.yaml", "last.ckpt", "metrics.csv", "report.html"]
    assert "bundled sample" in log.text and "shared layout" in log.text and f"Results are in {folder}" in log.text
    for command in re.findall(r"packlight ((?:compare|predict|export) .*)", log.text):
        cli(*command.split())
    assert len(read_jsonl("predictions.jsonl")) == 16 and (folder / "model/config.json").exists()
    losses = metric(folder, "train/loss")
    cli("fit", "--config", folder / "config.yaml", "--trainer.default_root_dir", folder, "--overwrite")
    assert metric(folder, "train/loss") == losses


@pytest.mark.parametrize(
    "words, message",
    [
        ("fit", "Choose a DataModule with --data: .*PreferenceDM"),
        ("fit --data PreferenceDm", "no class 'PreferenceDm'.*ArenaDM.*SupervisedDM"),
        ("fit --data PreferenceDM --model Reward", "no class 'Reward'.*RewardModel"),
        ("fit --data PreferenceDM --model SFT --data.model_name nowhere", "Use one of: DPO, RewardModel"),
        ("fit --data PreferenceDM --data.batch_size 0", "batch_size is 0"),
        ("fit --data PreferenceDM --data.packing tight", r"packing.*one of .*'shared'.*tight"),
        ("fit --data PreferenceDM --data.columns {promt:x}", "promt"),
        ('fit --data PreferenceDM --data.train_data {"path":"bad.jsonl","columns":{"promt":"x"}}', "promt"),
        ("predict --data PreferenceDM --output out.jsonl.xz", "JSON lines or Parquet, not .*xz"),
        ("predict --data PreferenceDM --data.train_data b*.jsonl --output bad.jsonl", "is an input"),
        ("inspect --data PreferenceDM --data.val_data [bad.jsonl] --html bad.jsonl", "is an input"),
        ("fit --data PreferenceDM --data.train_data a.jsonl b.jsonl", "several sources as one quoted word"),
        ("fit --data PreferenceDM --data.train_data+=b.jsonl", "several sources as one quoted word"),
        ("fit --data PreferenceDM --data.chat_template bad.jsonl", "holds no Jinja"),
        ("fit --data PreferenceDM --data.model_name ./nowhere", "model_name './nowhere', which is no folder"),
        ("fit --data PreferenceDM --model.beta 0", "beta must be above 0"),
        ("fit --data PreferenceDM --trainer.devices 0", "devices"),
        ("fit --data PreferenceDM --config nothing", "The bundled ones are: arena"),
        ("fit --data PreferenceDM --data.train_data bad.jsonl", r"bad.jsonl, line 1, field 'rejected'.*\\x1b"),
        ("fit --ckpt_path bad.jsonl", "cannot be read as a checkpoint"),
        ("predict --data PreferenceDM --output out.csv", "Only ArenaDM writes CSV"),
        ("predict --data PreferenceDM --data.predict_data bad.jsonl --output bad.jsonl", "is an input"),
    ],
)
def test_a_mistake_gets_one_message(cli, words, message):
    write_jsonl("bad.jsonl", [{"prompt": "q", "chosen": "a", "\x1b[2J": 1}])
    assert re.search(message, cli(*words.split(), fails=True), re.DOTALL)


def test_help_lists_the_classes_and_explains_every_option(cli, capsys):
    with pytest.raises(SystemExit):
        cli("--help")
    text = capsys.readouterr().out
    assert all(
        cls.__name__ in text for data_class, model_class, _ in TASKS.values() for cls in (data_class, model_class)
    )
    for data_class, model_class, _ in TASKS.values():
        with pytest.raises(SystemExit):
            cli("inspect", "--data", data_class.__name__, "--model", model_class.__name__, "--help-all")
        options = re.findall(
            r"^  (--(?:data|model)\.\w+).*?\s{2,}(\S[^\n]*)", capsys.readouterr().out, re.MULTILINE | re.DOTALL
        )
        assert len(options) > 30 and [name for name, sentence in options if not sentence[0].isupper()] == []


@pytest.mark.parametrize("command", ["fit", "test", "generate", "export"])
def test_a_tasks_help_fits_two_screens_and_has_its_own_options(cli, capsys, command):
    for name, own in (("PreferenceDM", "--model.beta"), ("ArenaDM", "--data.swap"), ("GroupDM", "--data.group_by")):
        with pytest.raises(SystemExit):
            cli(command, "--data", name, "--help")
        text = capsys.readouterr().out
        assert len(text.splitlines()) <= 80 and all(word in text for word in (own, "--ckpt_path", "--help-all"))


def test_flags_beat_the_checkpoint_and_templates_stay_text(cli, shallow):
    flags = [
        "--data.prompt_template",
        "Q: {prompt}",
        "--data.a_template={response}",
        "--data.instruction",
        "7",
        "--data.swap",
    ]
    cli("fit", "--data", "ArenaDM", "--data.model_name", shallow, *flags, "--trainer.max_steps", 1, *RUN)
    for source in (LAST, ["--config", "run/config.yaml"]):
        train = json.loads(cli("inspect", *source, "--data.closing", "[end]", "--json"))["splits"]["train"]
        text = "".join(part for _, part in train["shown"][0]["sequences"][0]["text"])
        assert text.startswith("7Q: ") and text.endswith("[end]") and train["examples"] == 2 * train["rows"]


def test_predict_keeps_a_line_for_rows_that_it_cannot_score(cli, shallow):
    rows = [
        {"prompt": "q", "chosen": "same", "rejected": "same", "note": "é"},
        {"prompt": "q"},
        {**pairs(1)[0], "chosen": "a " * 99},
    ]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "not json\n")
    flags = ["--data.bad_rows", "skip", "--data.max_length", 99, "--data.overlong", "drop"]
    cli("predict", *task_flags("dpo", shallow), "--data.predict_data", "in.jsonl", *flags)
    same, bad, long, broken = read_jsonl("predictions.jsonl")
    assert same["chosen_logprob"] == same["rejected_logprob"] < 0 and same["note"] == "é"
    assert "field 'chosen'" in bad["skipped"] and long == {**rows[2], "row": 2, "skipped": "overlong"}
    assert broken["row"] == 3 and "not valid JSON" in broken["skipped"]


def test_with_swap_exchanging_the_responses_exchanges_the_probabilities(cli, shallow):
    rows = [{"id": "=1+1", "prompt": "q " * 80, "response_a": "long " * 90, "response_b": "other " * 70}]
    rows.append(
        {"id": 7, "prompt": rows[0]["prompt"], "response_a": rows[0]["response_b"], "response_b": rows[0]["response_a"]}
    )
    flags = ["--data.swap", "true", "--data.max_length", 128, "--output", "out.csv"]
    cli(
        "predict",
        *task_flags("arena", save_classifier("judge", shallow, 3)),
        "--data.predict_data",
        write_jsonl("in.jsonl", rows),
        *flags,
    )
    header, (first_id, *first), (second_id, a, b, tie) = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["id", "winner_model_a", "winner_model_b", "winner_tie"] and (first_id, second_id) == (
        "'=1+1",
        "7",
    )
    assert list(map(float, first)) == pytest.approx([float(b), float(a), float(tie)], abs=1e-6) and a != b


def test_batched_generation_equals_stock_generation_one_at_a_time(cli, shallow, tokenizer):
    path = write_jsonl("in.jsonl", [{"question": row["prompt"]} for row in pairs(5)])
    cli("predict", *task_flags("gsm8k", shallow), "--model.max_new_tokens=12", "--data.predict_data", path)
    model = AutoModelForCausalLM.from_pretrained(shallow)
    lines = read_jsonl("predictions.jsonl")
    for line in lines:
        chat = [{"role": "user", "content": line["question"]}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert line["generation"] == tokenizer.decode(new).removesuffix(tokenizer.eos_token)
    assert len({line["generation"] for line in lines}) > 1


def test_exact_match_counts_right_answers(cli, shallow, monkeypatch):
    rows = sample("gsm8k", "eval")
    monkeypatch.setattr(
        tasks.SFT, "generate_replies", lambda self, batch, limit: [rows[0]["answer"]] * len(batch["row"])
    )
    cli("test", *task_flags("gsm8k", shallow), *RUN)
    assert metric("run", "test/exact_match") == [sum(r["answer"][-3:] == rows[0]["answer"][-3:] for r in rows) / 4]


def test_schedule_warm_up_clipping_and_tensorboard_from_configs(cli, shallow):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    configs = [f"--config=configs/{name}.yaml" for name in ("reward", "lora", "tensorboard", "checkpoints")]
    flags = ["--model.warmup=2", "--trainer.gradient_clip_val=1e-3", "--trainer.max_steps=9"]
    cli("fit", *configs, "--data.model_name", shallow, *flags, *RUN)
    assert metric("run", "train/lr") == pytest.approx([share * 2e-4 for share in (0, 0.5, 1, 0.75, 0.5, 0.25)])
    events = EventAccumulator("runs/tensorboard/version_0").Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(metric("run", "train/loss"))
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    assert all("lora_" in name or "score" in name for name in checkpoint["state_dict"])
    moments = [state["exp_avg"].flatten() for state in checkpoint["optimizer_states"][0]["state"].values()]
    assert 0 < torch.cat(moments).norm() < 1e-3


def test_predict_with_no_row_to_score(cli, shallow):
    path = write_jsonl("in.jsonl", [{"prompt": "q"}])
    cli("predict", *task_flags("dpo", shallow), "--data.predict_data", path, "--data.bad_rows", "skip")
    assert ["skipped" in line for line in read_jsonl("predictions.jsonl")] == [True]


def test_predict_keeps_fields_that_share_a_name_with_its_own(cli, shallow):
    rows = [
        {**row, "row": name, "skipped": False, "input_skipped": 3}
        for row, name in zip(pairs(2), ("A-17", 1), strict=True)
    ]
    flags = ["--data.packing=padded", "--data.batch_size=1", "--trainer.limit_predict_batches=0.5"]
    cli("predict", *task_flags("dpo", shallow), "--data.predict_data", write_jsonl("in.jsonl", rows), *flags)
    first, second = read_jsonl("predictions.jsonl")
    assert (first["row"], first["input_row"], first["input_skipped"]) == (0, "A-17", False) and "skipped" not in first
    assert first["input_input_skipped"] == 3
    assert (second["row"], second["skipped"]) == (1, "limit_predict_batches") and "input_row" not in second


def test_seed_everything_decides_the_order_unless_the_data_has_a_seed(cli, shallow):
    def losses(*flags):
        cli("fit", *pair_flags(shallow, 24), "--model.loss=simpo", "--trainer.max_steps=1", *flags, *RUN, "--overwrite")
        return metric("run", "train/loss")

    assert losses("--seed_everything=1") == losses("--data.seed=1") != losses()
    assert losses("--seed_everything=1", "--data.seed=0") == losses()
    losses("--seed_everything=5")
    cli("fit", *LAST)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["seed_everything"] == 5


def test_the_closing_words_have_the_metrics_of_the_final_weights(cli, shallow, log):
    cli("fit", *pair_flags(shallow, 17), "--trainer.max_steps=3", "--model.lr=1e-2", *RUN)
    earlier, final = metric("run", "val/loss")
    assert f"val/loss {final:.4g}" in log.text and f"val/loss {earlier:.4g}" not in log.text
