"""The figures of `test` and of a run, against a calculation from the lines of `predict`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tasks.runs import html_report as run_report
from tests.cli.flags import LAST, RUN
from tests.helpers import groups, metric, pair_flags, pairs, read_jsonl, sample, save_classifier, user, write_jsonl


def scored(cli, rows, *flags):
    """The file that `test` writes, and the lines of `predict`."""
    path = write_jsonl("rows.jsonl", rows)
    cli("test", *flags, "--data.test_data", path, "--data.batch_size=5")
    cli("predict", *flags, "--data.predict_data", path)
    return json.loads(Path("test_results.json").read_text()), read_jsonl("predictions.jsonl")


def values(results):
    return {name: figure["value"] for name, figure in results["metrics"].items()}


def calibration(confidences, rights):
    bins = np.minimum(np.array(confidences) * 10, 9).astype(int)
    return sum(abs((np.array(confidences) - rights)[bins == at].sum()) for at in range(10)) / len(bins)


def test_a_reward_models_checks_on_pairs_and_its_mean_over_subsets(cli, shallow, tokenizer):
    rows = [row | {"kind": "ab"[at < 9]} for at, row in enumerate(pairs(40))]
    flags = ["--data=PreferenceDM", "--data.model_name", save_classifier("scorer", shallow), "--data.metrics_by=kind"]
    results, lines = scored(cli, rows, *flags)
    gaps = np.array([line["chosen_reward"] - line["rejected_reward"] for line in lines])
    is_longer = [len(tokenizer(row["rejected"]).input_ids) > len(tokenizer(row["chosen"]).input_ids) for row in rows]
    assert 0 < sum(is_longer) < 40 and values(results) == pytest.approx(
        {
            "accuracy": (gaps > 0).mean(),
            "margin": gaps.mean(),
            "loss": np.logaddexp(0, -gaps).mean(),
            "accuracy_longer_worse": (gaps[is_longer] > 0).mean(),
            "calibration_error": calibration(1 / (1 + np.exp(-abs(gaps))), gaps > 0),
            "accuracy_over_subsets": ((gaps[:9] > 0).mean() + (gaps[9:] > 0).mean()) / 2,
        },
        abs=1e-5,
    )
    margin = results["metrics"]["margin"]
    assert margin["high"] - margin["value"] == pytest.approx(2.0227 * gaps.std(ddof=1) / 40**0.5, rel=1e-3)
    assert results["subsets"]["b"]["examples"] == 9 and values(results["subsets"]["b"])["margin"] == pytest.approx(
        gaps[:9].mean(), abs=1e-5
    )
    copied, _ = scored(cli, rows * 3, *flags)
    assert copied["metrics"] == {name: pytest.approx(figure, abs=1e-4) for name, figure in results["metrics"].items()}


def test_best_of_n_has_an_interval(cli, shallow):
    results, lines = scored(cli, groups(20), "--data=GroupDM", "--data.model_name", save_classifier("scorer", shallow))
    top1 = np.mean([line["input_scores"][line["best"]] == max(line["input_scores"]) for line in lines])
    gaps = np.array(
        [
            a - b
            for line in lines
            for a, s in zip(line["rewards"], line["input_scores"], strict=True)
            for b, t in zip(line["rewards"], line["input_scores"], strict=True)
            if s > t
        ]
    )
    found = results["metrics"]
    assert found["top1"]["low"] < found["top1"]["value"] == pytest.approx(top1) and found["top1"]["high"] > top1
    assert found["calibration_error"]["value"] == pytest.approx(
        calibration(1 / (1 + np.exp(-abs(gaps))), gaps > 0), abs=1e-5
    )
    assert found["calibration_error"]["low"] is not None


def test_a_judges_checks(cli, shallow):
    rows = [
        {
            "prompt": row["prompt"],
            "response_a": row["chosen"],
            "response_b": row["rejected"],
            "winner": ("a", "b", "tie")[at % 3],
        }
        for at, row in enumerate(pairs(30))
    ]
    flags = ["--data=ArenaDM", "--data.model_name", save_classifier("scorer", shallow, 3), "--data.closing="]
    results, lines = scored(cli, rows, *flags)
    _, swapped = scored(
        cli, [row | {"response_a": row["response_b"], "response_b": row["response_a"]} for row in rows], *flags
    )
    given, back = (
        np.array([line["probabilities"] for line in lines]),
        np.array([line["probabilities"] for line in swapped])[:, [1, 0, 2]],
    )
    rights = given.argmax(1) == np.arange(30) % 3
    gaps = np.array(
        [
            (len(r["response_b"].split()) - len(r["response_a"].split())) * {"a": 1, "b": -1, "tie": 0}[r["winner"]]
            for r in rows
        ]
    )
    assert values(results)["accuracy_longer_worse"] == pytest.approx(rights[gaps > 0].mean())
    assert values(results)["calibration_error"] == pytest.approx(calibration(given.max(1), rights), abs=1e-5)
    both, _ = scored(cli, rows, *flags, "--data.swap=true")
    assert 0 < values(both)["swap_agreement"] == pytest.approx((given.argmax(1) == back.argmax(1)).mean())


@pytest.mark.parametrize("model, scale", [("DPO", 0.1), ("INPO", 1)])
def test_a_policys_health(cli, shallow, model, scale):
    data = f"--data={'Nash' * (model == 'INPO')}PreferenceDM"
    cli("fit", data, f"--model={model}", "--data.model_name", shallow, "--model.lr=1e-2", *RUN)
    _, before = scored(cli, sample("preference", "eval"), data, "--data.model_name", shallow)
    cli("predict", *LAST, "--data.predict_data=rows.jsonl")
    for side in ("chosen", "rejected"):
        start, end = (
            np.mean([line[f"{side}_logprob"] for line in lines]) for lines in (before, read_jsonl("predictions.jsonl"))
        )
        assert metric("run", f"val/{side}_logprob") == [pytest.approx(end, rel=1e-5)]
        assert metric("run", f"val/{side}_reward") == [pytest.approx(scale * (end - start), abs=1e-3)]
        assert len(metric("run", f"train/{side}_reward")) == len(metric("run", f"train/{side}_logprob")) == 6


def test_a_run_that_stops_between_validations_validates_its_final_weights(cli, shallow, log):
    flags = [*pair_flags(shallow, 40), "--data.val_fraction=0.2", "--model.lr=1e-2", "--trainer.val_check_interval=2"]
    cli("fit", *flags, "--trainer.default_root_dir=whole")
    cli("fit", *flags, *RUN, "--trainer.max_steps=3")
    *_, last = losses = metric("run", "val/loss")
    cli("validate", *LAST, "--trainer.default_root_dir=again")
    assert (
        len(losses) == 2 and metric("again", "val/loss") == [pytest.approx(last)] and f"val/loss {last:.4g}" in log.text
    )
    assert "after step 3" in Path("run/report.html").read_text()
    cli("fit", *LAST)
    assert metric("run", "val/loss") == metric("whole", "val/loss")


def test_the_shipped_config_shows_stock_greedy_replies_and_changes_no_step(cli, shallow):
    flags = [*pair_flags(shallow, 24), "--data.val_fraction=0.3", "--model.lr=1e-2", "--trainer.val_check_interval=1"]
    cli("fit", *flags, "--trainer.default_root_dir=plain")
    cli("fit", *flags, "--config=replies", *RUN, "--trainer.max_steps=1")
    cli("fit", *LAST)
    lines = read_jsonl("run/replies.jsonl")
    assert metric("run", "train/loss") == metric("plain", "train/loss")
    assert [line["step"] for line in lines] == sorted([0, 1, 2, 3] * 3) and len({line["prompt"] for line in lines}) == 3
    model, tokenizer = AutoModelForCausalLM.from_pretrained(shallow), AutoTokenizer.from_pretrained(shallow)
    ids = torch.tensor([tokenizer(lines[0]["prompt"]).input_ids])
    reply = tokenizer.decode(model.generate(ids, max_new_tokens=64)[0, ids.shape[1] :]).removesuffix("<|im_end|>")
    assert lines[0]["reply"] == reply and "What the model says" in Path("run/report.html").read_text()
    assert "needs a language model" in cli("fit", *flags, "--model=RewardModel", "--config=replies", fails=True)


def test_prompts_of_ones_own_go_through_the_template(cli, shallow, tokenizer):
    callback = {"class_path": "tasks.SampleReplies", "init_args": {"prompts": ["Hi"], "max_new_tokens": 3}}
    cli("fit", *pair_flags(shallow, 4), f"--trainer.callbacks+={json.dumps(callback)}", *RUN)
    ids = tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True, return_tensors="pt").input_ids
    reply = tokenizer.decode(AutoModelForCausalLM.from_pretrained(shallow).generate(ids, max_new_tokens=3)[0, -3:])
    first, last = read_jsonl("run/replies.jsonl")
    assert first == {"step": 0, "prompt": "Hi", "reply": reply, "unfinished": True} and last["step"] == 1


@pytest.mark.parametrize("fault", ["a folder in its place", "an error in the page"])
def test_a_report_that_cannot_be_written_costs_nothing(cli, shallow, monkeypatch, fault):
    if fault == "a folder in its place":
        Path("run/report.html/inside").mkdir(parents=True)
        Path("run/test_results.json/inside").mkdir(parents=True)
    else:
        monkeypatch.setattr(run_report, "write_run_page", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="report is missing"):
        cli("fit", "--data=PreferenceDM", "--data.model_name", shallow, *RUN)
    assert "test/accuracy" in cli("test", *LAST)
