"""`where`, `relabel` and `defaults`, and the kinds of source that need no conversion script."""

import csv
import json
import sys
from collections import Counter
from pathlib import Path

import openpyxl
import pandas
import pytest

from datamodules import ArenaDM, CriticDM, GroupDM, PacklightError, PreferenceDM, ProcessRewardDM, SupervisedDM
from datamodules.sources import text_files
from tasks import DPO
from tests.cli.flags import LAST, RUN
from tests.data.test_reading import table
from tests.helpers import (
    assistant,
    examples,
    fit,
    groups,
    metric,
    pairs,
    plain,
    read_jsonl,
    rollouts,
    shared,
    user,
    write_jsonl,
)

RATED = [
    {**row, "subset": "ab"[at % 2], "meta": {"stars": at}, "tags": ["x"] * (at > 3)} for at, row in enumerate(pairs(6))
]


@pytest.mark.parametrize(
    "where, kept",
    [
        ({"subset": "a"}, [0, 2, 4]),
        ({"Subset": ["B", "c"]}, [1, 3, 5]),
        ({"meta.stars": {"min": 2, "max": "4.0"}, "subset": "a"}, [2, 4]),
        ({"meta.stars": [1.0, "3"]}, [1, 3]),
    ],
)
def test_where_keeps_matching_rows_and_counts_the_others(tiny, where, kept):
    Path("a.csv").write_text(table(RATED, ";"))
    for source in (RATED, "a.csv"):
        found, data = examples(PreferenceDM, source, model_name=tiny, where=where)
        assert [example.row for example in found] == kept
        assert data.inspect()["splits"]["train"]["dropped"] == {"filtered": 6 - len(kept)}


def test_where_comes_before_grouping_and_before_a_row_is_judged(tiny):
    rows = [{**row, "keep": True} for row in rollouts(groups(3))]
    mixed = [{"keep": False}, *rows, {**rows[0], "keep": False}]
    got, expected = (examples(GroupDM, own, model_name=tiny, where={"keep": 1})[0] for own in (mixed, rows))
    assert plain(got) == plain(expected)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"where": {"subset": "c"}}, "No row of .* matches.*'subset' holds 'a', 'b'"),
        ({"where": {"subset": "__import__('os').getcwd()"}}, "No row of .* matches"),
        ({"where": {"set": "a"}}, "column 'set'.*Its columns are: prompt, chosen, rejected, subset"),
        ({"where": {"subset": {"above": 1}}}, "where must be like"),
        ({"relabel": {"label": {1: 2}}}, "A key of relabel is 'label'"),
        ({"relabel": {"winner": "a"}}, "relabel must be like"),
        ({"defaults": {"sytem": "s"}}, "A key of defaults is 'sytem'"),
    ],
)
def test_a_rule_that_does_not_fit_says_why(tiny, options, message):
    with pytest.raises(PacklightError, match=message):
        examples(PreferenceDM, RATED, model_name=tiny, **options)


def test_each_source_may_have_rules_of_its_own(tiny):
    battle = {"prompt": "q", "a": "cat", "b": "dog", "label": "2.0"}
    columns = {"response_a": "a", "response_b": "b", "winner": "label"}
    sources = [
        {"path": RATED, "where": {"tags": "x"}, "defaults": {"margin": 3}},
        {"path": [battle], "columns": columns, "relabel": {"winner": {1: "model_a", 2: "model_b"}}},
    ]
    expected = [*({**row, "margin": 3} for row in RATED[4:]), {"prompt": "q", "chosen": "dog", "rejected": "cat"}]
    assert plain(examples(PreferenceDM, sources, model_name=tiny)[0]) == plain(
        examples(PreferenceDM, expected, model_name=tiny)[0]
    )


def test_relabel_translates_numbers_and_the_items_of_a_list(tiny):
    rows = [{"prompt": "q", "continuation": "a", "rating": word} for word in ("Great", 2)]
    found, _ = examples(CriticDM, rows, model_name=tiny, relabel={"rating": {"great": 5, 5: 0}})
    assert [example.values["rating"][0] for example in found] == [5, 2]
    for labels in ([1, -1, 0], "[1, -1, 0]"):
        rows = [{"prompt": "q", "completions": list("abc"), "labels": labels}]
        (example,), _ = examples(ProcessRewardDM, rows, model_name=tiny, relabel={"labels": {-1: 0, 0: 1}})
        assert example.values["step_labels"].tolist() == [1, 0, 1]


def test_rules_go_through_flags_checkpoints_and_configs(cli, shallow):
    rows = [{"q": f"q{at}", "a": "cat", "b": "dog", "label": 1 + at % 2, "set": "xy"[at // 8]} for at in range(10)]
    flags = ["--data.columns={prompt: q, response_a: a, response_b: b, winner: label, context: null}"]
    flags += ["--data.relabel={winner: {1: model_a, 2: model_b}}", "--data.where={set: x}"]
    flags += [
        "--data.defaults={system: Be brief., tools: [{name: f}]}",
        "--data.train_data",
        write_jsonl("a.jsonl", rows),
    ]
    cli("fit", "--data=PreferenceDM", "--data.model_name", shallow, *flags, *RUN)
    cli("predict", *LAST, "--data.predict_data=a.jsonl")
    assert [line.get("skipped") for line in read_jsonl("predictions.jsonl")] == [None] * 8 + ["filtered"] * 2
    shown = [cli("inspect", *source, "--json") for source in (LAST, ["--config=run/config.yaml"])]
    assert shown[0] == shown[1] and "Be brief." in shown[0] and metric("run", "train/examples") == [8]


@pytest.mark.parametrize("data, model", [("ArenaDM", "Classifier"), ("PreferenceDM", "RewardModel")])
@pytest.mark.sampled(1)
def test_llmbar_trains_with_flags_alone(cli, shallow, data, model):
    flags = ["--data.columns={prompt: input, response_a: output_1, response_b: output_2, winner: label}"]
    flags += [
        "--data.relabel={winner: {1: model_a, 2: model_b}}",
        "--data.train_data",
        shared("data/preference/llmbar.jsonl"),
    ]
    flags += ["--data.max_length=256", "--trainer.max_steps=2"]
    cli("fit", "--data", data, "--model", model, "--data.model_name", shallow, *flags, *RUN)
    report = json.loads(cli("inspect", *LAST, "--json"))["splits"]
    assert sum(split["rows"] for split in report.values()) == 419 and report["train"]["unread_columns"] == ["subset"]


def test_the_real_battles_make_pairs_and_their_ties_are_counted(tiny):
    report = examples(PreferenceDM, shared("data/arena/pandalm.csv"), model_name=tiny)[1].inspect()["splits"]["train"]
    assert report["dropped"] == {"tie": 105} and report["examples"] == 894


def test_frames_sheets_and_whole_tables_in_json_give_the_same_examples(tiny):
    rows = [
        {"prompt": f"q{at}", "continuation": text, "rating": at / 2} for at, text in enumerate(("007", "NA", "a\nb"))
    ]
    frame, book = pandas.DataFrame(rows), openpyxl.Workbook()
    for cells in (
        ["Ratings, March"],
        [],
        ["Prompt", "Continuation", None, "Rating "],
        *([r["prompt"], r["continuation"], None, r["rating"]] for r in rows),
    ):
        book.active.append(cells)
    book.create_sheet("Empty")
    book.save("a.xlsx")
    for orient in ("columns", "index", "split", "table"):
        frame.to_json(f"{orient}.json", orient=orient)
    Path("wrapped.json").write_text(json.dumps({"version": 2, "data": rows}, indent=1))
    Path("indented.jsonl").write_text("\n".join(json.dumps(row, indent=2) for row in rows))
    expected = plain(examples(CriticDM, rows, model_name=tiny)[0])
    frames = (
        frame,
        frame.set_index("prompt"),
        [frame[:1], {"path": frame[1:].assign(system=None, context=float("nan"))}],
    )
    for source in (*frames, "a.xlsx", "indented.jsonl", *Path().glob("*.json")):
        assert plain(examples(CriticDM, source, model_name=tiny)[0]) == expected, source

    book["Empty"].append(["note"])
    book.save("a.xlsx")
    with pytest.raises(PacklightError, match="has the sheets Sheet, Empty"):
        examples(CriticDM, "a.xlsx", model_name=tiny)
    assert plain(examples(CriticDM, {"path": "a.xlsx", "sheet": "Sheet"}, model_name=tiny)[0]) == expected


def test_a_frame_trains_and_is_not_stored_in_the_checkpoint(shallow):
    data = PreferenceDM(shallow, pandas.DataFrame(pairs(3)))
    assert fit(DPO(), data).rows and data.hparams.train_data == "<in-memory data>"


def test_a_missing_extra_is_named(tiny, monkeypatch):
    Path("a.xlsx").write_text("")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(PacklightError, match=r"packlight\[excel\]"):
        examples(CriticDM, "a.xlsx", model_name=tiny)


def test_a_conversation_on_each_line(tiny):
    chats = [[user(f"q{at}"), assistant("a")] for at in range(3)]
    Path("a.json").write_text(json.dumps(chats))
    expected = plain(examples(SupervisedDM, [{"messages": chat} for chat in chats], model_name=tiny)[0])
    for source in (write_jsonl("a.jsonl", chats), "a.json"):
        assert plain(examples(SupervisedDM, source, model_name=tiny)[0]) == expected


def test_columns_with_no_name_or_with_the_same_one_are_named(tiny):
    Path("a.csv").write_text("prompt,completion,,note,note\nq,a,x,,y\n")
    report = examples(SupervisedDM, "a.csv", model_name=tiny)[1].inspect()["splits"]["train"]
    assert report["unread_columns"] == ["(column 3)", "note (column 5)"]


def test_a_weight_applies_to_a_glob_as_a_whole(tiny):
    for at, row in enumerate(pairs(10)):
        write_jsonl(f"part{at}.jsonl", [row])
    loader = PreferenceDM(tiny, [{"path": "part*.jsonl", "weight": 0.3}, pairs(4)], val_fraction=0).train_dataloader()
    assert Counter(row < 10 for batch in loader for row in batch["row"].tolist()) == {True: 3, False: 4}


def test_a_file_that_changes_while_it_is_read_is_not_cached(tiny, monkeypatch):
    path, read = write_jsonl("a.jsonl", pairs(3)), text_files._rows_of_json
    monkeypatch.setattr(text_files, "_rows_of_json", lambda *args: write_jsonl(path, pairs(4)) and read(*args))
    with pytest.raises(PacklightError, match=r"a\.jsonl changed while it was being read"):
        examples(PreferenceDM, path, model_name=tiny, cache_dir="cache")
    assert [file for file in Path("cache").iterdir() if file.is_dir()] == []


def test_a_cell_above_the_limit_is_refused_whatever_limit_another_library_has_set(tiny):
    Path("a.csv").write_text('prompt,continuation,rating\nq,"' + ("x" * 999 + "\n") * 9000)
    before = csv.field_size_limit(1 << 30)
    try:
        with pytest.raises(PacklightError, match="line 2: the row is larger than the limit"):
            examples(CriticDM, "a.csv", model_name=tiny)
    finally:
        csv.field_size_limit(before)
    with pytest.raises(PacklightError, match="expected a number"):
        examples(CriticDM, [{"prompt": "q", "continuation": "a", "rating": "1" * 100_000 + "x"}], model_name=tiny)


def test_a_battles_calls_and_reasoning_reach_the_judge(tiny):
    call = {"function": {"name": "tide", "arguments": {"port": "Leith"}}}
    sides = {
        "conversation_a": [user("q"), assistant("", tool_calls=[call])],
        "conversation_b": [user("q"), assistant("b", reasoning="hm")],
    }
    (example,), data = examples(ArenaDM, [{**sides, "winner": "a"}], model_name=tiny)
    assert all(word in data.tokenizer.decode(example.sequences[0].ids) for word in ("Leith", "hm"))


def test_a_spreadsheets_row_of_totals_is_no_example(tiny):
    Path("a.csv").write_text("prompt,continuation,rating\nTotal,18,5\nq,a,4\nTotal,,9\n")
    with pytest.raises(PacklightError, match="line 4, this looks like a spreadsheet's row of totals"):
        examples(CriticDM, "a.csv", model_name=tiny)


def test_where_takes_yamls_booleans_for_their_words_and_no_ambiguous_number_for_a_range(tiny):
    rows = [{"prompt": "q", "continuation": "a", "rating": 1, "ok": ok, "n": "1,234"} for ok in ("yes", "No")]
    assert [example.row for example in examples(CriticDM, rows, model_name=tiny, where={"ok": False})[0]] == [1]
    with pytest.raises(PacklightError, match="field 'n': '1,234' is ambiguous"):
        examples(CriticDM, rows, model_name=tiny, where={"n": {"max": 10}})
