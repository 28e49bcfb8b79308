"""Evaluation says on which subsets and rows a model fails, and how sure its figures are."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules import ArenaDM, CriticDM, FeedbackDM, GroupDM, PacklightError, PreferenceDM
from tasks import RewardModel
from tasks.evaluation.confidence_intervals import wilson_interval
from tests.cli.flags import task_flags
from tests.helpers import (
    examples,
    groups,
    pair_flags,
    pairs,
    read_jsonl,
    sample,
    save_classifier,
    shared,
    stock_logprobs,
    thumbs,
    validate,
    write_jsonl,
)
from tests.tasks_table import OTHER_PAIRINGS, TASKS


@pytest.mark.parametrize("task", ["reward", "arena", "process", "critic", "supervised", "grpo", "kto"])
@pytest.mark.sampled(3)
def test_each_subsets_metrics_are_those_of_evaluating_it_alone(shallow, task):
    data_class, model_class, make = TASKS[task]
    rows = [row | {"Kind": (1, "1", 1.0, "Hard", "hard ", None)[at % 6]} for at, row in enumerate(make()[:13])]
    module, options = model_class(), {"model_name": shallow, "val_data": rows, "batch_size": 3}
    found = validate(module, data_class(**options, metrics_by="kind"))
    assert {name: value for name, value in found.items() if "/" not in name} == pytest.approx(
        validate(module, data_class(**options)), rel=1e-5, abs=1e-6, nan_ok=True
    )
    for name, value in (("1", 1), ("Hard", "hard"), ("(none)", None)):
        alone = validate(module, data_class(**options, where={"kind": value}))
        own = {key.removesuffix(f"/{name}"): value for key, value in found.items() if key.endswith(f"/{name}")}
        assert own == pytest.approx(alone, rel=0, abs=0, nan_ok=True)


def test_the_real_benchmarks_subsets(shallow):
    columns = {"prompt": "input", "response_a": "output_1", "response_b": "output_2", "winner": "label"}
    path, module = shared("data/preference/llmbar.jsonl"), RewardModel()
    options = {"columns": columns, "relabel": {"winner": {1: "a", 2: "b"}}, "val_data": path, "max_length": 256}
    found = validate(module, PreferenceDM(shallow, metrics_by="subset", **options))
    for subset in {row["subset"] for row in read_jsonl(path)}:
        alone = validate(module, PreferenceDM(shallow, where={"subset": subset}, **options))
        assert {name: found[f"{name}/{subset}"] for name in alone} == alone


def test_sources_are_subsets_unless_a_column_has_that_name(shallow):
    files = [write_jsonl("a.jsonl", pairs(2)), write_jsonl("b.jsonl", pairs(3, seed=1))]
    found = validate(RewardModel(), PreferenceDM(shallow, val_data=files, metrics_by="source"))
    assert (found["examples/a.jsonl"], found["examples/b.jsonl"]) == (2, 3)
    data = PreferenceDM(shallow, val_data=[row | {"source": "web"} for row in pairs(2)], metrics_by="source")
    assert (
        validate(RewardModel(), data)["examples/web"] == 2 and data.inspect()["splits"]["val"]["unread_columns"] == []
    )


def test_a_column_that_is_missing_or_has_too_many_values_is_refused(cli, shallow):
    flags = pair_flags(shallow, 120, "test")
    assert "at most 100 different values" in cli("test", *flags, "--data.metrics_by=prompt", fails=True)
    assert "Its columns are: prompt, chosen" in cli("test", *flags, "--data.metrics_by=kind", fails=True)


def test_the_table_has_each_subsets_size_and_interval_and_keeps_its_name_as_text(cli, shallow):
    rows = [row | {"kind": "[red]a/b\x1b[2J" if at < 4 else "rest"} for at, row in enumerate(pairs(14))]
    flags = [*task_flags("reward", shallow), "--data.test_data", write_jsonl("a.jsonl", rows), "--data.metrics_by=kind"]
    table = cli("test", *flags, "--output=out.jsonl")
    lines = read_jsonl("out.jsonl")
    for name, own in (("(all)", lines), ("[red]a/b\\x1b[2J", lines[:4]), ("rest", lines[4:])):
        share = sum(line["chosen_reward"] > line["rejected_reward"] for line in own) / len(own)
        cells = re.search(rf"{re.escape(name)} +(\d+) +(\S+) +(\S+) to (\S+)", table).groups()
        assert list(map(float, cells)) == pytest.approx([len(own), share, *wilson_interval(share, len(own))], abs=1e-3)


@pytest.mark.parametrize("task", [*TASKS, "group sft", "group reward", "feedback sft"])
@pytest.mark.sampled(4)
def test_output_has_each_rows_results_and_loss(cli, shallow, task):
    data_class, model_class, make = (TASKS | OTHER_PAIRINGS)[task]
    path = write_jsonl("rows.jsonl", make() if task in OTHER_PAIRINGS else make()[:5])
    if outputs := {"reward": 1, "group reward": 1, "critic": 1, "arena": 3, "rating": 2}.get(task):
        shallow = save_classifier("scorer", shallow, outputs)
    flags = ["--data", data_class.__name__, "--model", model_class.__name__, "--data.model_name", shallow]
    cli("validate", *flags, "--data.val_data", path, "--data.batch_size=3", "--output=val.jsonl")
    lines = read_jsonl("val.jsonl")
    assert [line["row"] for line in lines] == list(range(len(read_jsonl(path))))
    for line in lines[:: 2 if task in TASKS else 99]:
        if task in TASKS:
            alone = validate(model_class(), data_class(shallow, val_data=[read_jsonl(path)[line["row"]]]))
            assert line["loss"] == pytest.approx(alone["loss"], rel=1e-4, abs=1e-5)
    assert all(("loss" in line) == (task != "feedback sft" or line["label"]) for line in lines)
    if task not in ("supervised", "gsm8k", "feedback sft"):
        cli("predict", *flags, "--data.predict_data", path)
        for line, predicted in zip(lines, read_jsonl("predictions.jsonl"), strict=True):
            results = predicted.keys() - read_jsonl(path)[line["row"]].keys()
            results = {name for name in results if not name.startswith("input_")}  # Labels keep their names here.
            found = {name: line.get(f"predicted_{name}", line.get(name)) for name in results}
            assert found == {name: pytest.approx(predicted[name], abs=1e-4) for name in results}


def test_output_on_held_out_rows_and_on_generated_answers(cli, tiny):
    path = write_jsonl("a.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(20)])
    cli("validate", *task_flags("supervised", tiny), "--data.train_data", path, "--data.folds=4", "--output=out.jsonl")
    model, lines = AutoModelForCausalLM.from_pretrained(tiny), read_jsonl("out.jsonl")
    found, _ = examples(TASKS["supervised"][0], path, model_name=tiny)
    assert len(lines) == 5
    for line in lines:
        with torch.no_grad():
            assert line["loss"] == pytest.approx(
                -stock_logprobs(model, found[line["row"]].sequences[0]).mean().item(), rel=1e-4
            )
    path = write_jsonl("b.jsonl", sample("gsm8k")[:2])
    cli("test", *task_flags("gsm8k", tiny), "--data.test_data", path, "--output=out.jsonl")
    assert [(line["exact_match"], "generation" in line) for line in read_jsonl("out.jsonl")] == [(0, True)] * 2


@pytest.mark.parametrize("folds", [2, 5])
def test_the_folds_are_disjoint_by_prompt_and_cover_the_file(shallow, folds):
    rows = [*pairs(23), *(row | {"chosen": "other"} for row in pairs(6))]
    held = []
    for fold in range(folds):
        data = PreferenceDM(shallow, rows, folds=folds, fold=fold, seed=fold)
        train, val = ([data.dataset(name)[at] for at in range(len(data.dataset(name)))] for name in ("train", "val"))
        assert not {e.prompt for e in train} & {e.prompt for e in val} and len(train) + len(val) == len(rows)
        assert abs(len(val) - len(rows) / folds) <= 2
        held += [example.row for example in val]
    assert sorted(held) == list(range(len(rows)))
    with pytest.raises(PacklightError, match="must be less than folds"):
        PreferenceDM(shallow, rows, folds=folds, fold=folds)
    with pytest.raises(PacklightError, match="only 1 different prompts"):
        PreferenceDM(shallow, rows[:1], folds=folds).dataset("val")


def test_inspect_warns_of_rows_that_contradict_each_other(shallow):
    pair, group, thumb, rated = pairs(1)[0], groups(1)[0], thumbs(1)[0], sample("critic")[0]
    battle = {"prompt": "q", "response_a": "cat", "response_b": "dog", "winner": "a"}
    swapped = battle | {"response_a": "dog", "response_b": "cat"}
    cases = [
        (PreferenceDM, pair, pair, pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]}),
        (GroupDM, group, group, group | {"scores": group["scores"][::-1]}),
        (FeedbackDM, thumb, thumb, thumb | {"label": False}),
        (CriticDM, rated, rated, rated | {"rating": 99}),
        (ArenaDM, battle, swapped | {"winner": "b"}, swapped),
    ]
    for data_class, row, same, opposite in cases:
        reports = [data_class(shallow, own, val_fraction=0).inspect() for own in ([row, same], [row, same, opposite])]
        assert "contradict" not in json.dumps(reports[0])
        assert re.search(r"1 rows contradict .*row 2 against .*row 0", json.dumps(reports[1]))
