"""Rows mean what they say. Where they could mean two things, the refusal's own flags settle it."""

import json
import re
from pathlib import Path

import openpyxl
import pytest
import yaml
from transformers import AutoModelForCausalLM

import datamodules as d
from tasks import DPO, KTO, RewardModel
from tests.cli.flags import LAST, RUN
from tests.helpers import (
    TEMPLATES,
    assistant,
    examples,
    fit,
    groups,
    pair_flags,
    pairs,
    plain,
    predict,
    read_jsonl,
    save_classifier,
    shared,
    stock_logprobs,
    text_of,
    trained_text,
    user,
    write_jsonl,
)

CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "moon"}}}


@pytest.fixture
def read(tiny):
    def found(data_class, rows, **options):
        return examples(data_class, rows, model_name=tiny, **options)[0]

    return found


@pytest.fixture
def trained(tiny):
    def texts(data_class, rows, **options):
        found, data = examples(data_class, rows, model_name=tiny, **options)
        return [trained_text(data, tokens) for example in found for tokens in example.sequences]

    return texts


def remedies(read, data_class, rows, **options):
    """The options that each flag in the refusal stands for."""
    with pytest.raises(d.PacklightError, match=r"(row|line) \d") as refusal:
        read(data_class, rows, **options)
    flags = re.findall(r"--data\.(\w+) ('[^']*'|\w+)", str(refusal.value))
    return [{name: yaml.safe_load(value.strip("'"))} for name, value in flags]


@pytest.mark.parametrize(
    "column, good, bad", [("label", 1, 0), ("label", "good", "bad"), ("label", 1, -1), ("is_good", True, False)]
)
def test_labels_that_may_be_thumbs(read, column, good, bad):
    rows = [{"prompt": f"{at}", "completion": "a", column: value} for at, value in enumerate((good, bad, good))]
    as_thumbs, as_classes = remedies(read, d.SupervisedDM, rows)
    assert [[own.row for own in read(d.SupervisedDM, rows, **way)] for way in (as_thumbs, as_classes)] == [
        [0, 2],
        [0, 1, 2],
    ]
    assert len(read(d.SupervisedDM, [*rows, {**rows[0], column: 2}])) == 4


def step_labels(read, rows, **options):
    return [own.values["step_labels"].tolist() for own in read(d.ProcessRewardDM, rows, **options)]


def test_a_label_that_may_be_an_outcome(read):
    rows = [{"problem": "q", "steps": ["a", "b"], "label": label} for label in (1, 0)]
    as_outcome, as_index = remedies(read, d.ProcessRewardDM, rows)
    assert step_labels(read, rows, **as_outcome) == [[1, 1], [0, 0]]
    assert step_labels(read, rows, **as_index) == [[1, 0], [0]]


@pytest.mark.parametrize("indices", [[1, "N/A"], [1, 3], [1, -1, *[2] * 30]])
def test_steps_that_seem_to_count_from_one(read, indices):
    rows = [{"problem": "q", "steps": ["a", "b", "c"], "first_error_step": index} for index in indices]
    from_one, _ = remedies(read, d.ProcessRewardDM, rows)[:2]
    assert step_labels(read, rows, **from_one)[:2] == [[0], [1, 1, 0] if 3 in indices else [1, 1, 1]]
    assert step_labels(read, rows[:1]) == [[1, 0]]


def test_a_turns_weight_is_refused_unless_it_is_0_or_1(read, trained):
    rows = [{"messages": [user("q"), assistant("a", weight=0.01), user("r"), assistant("b")]}]
    (ignoring,) = remedies(read, d.SupervisedDM, rows)
    assert trained(d.SupervisedDM, rows, **ignoring) == ["a<|im_end|>b<|im_end|>"]


@pytest.mark.parametrize("template", [None, "deepseek_r1_distill", "qwen3", "llama3"])
def test_a_trained_reply_keeps_its_reasoning(tiny, trained, template):
    options = {"chat_template": template and str(TEMPLATES / f"{template}.jinja")}
    for reply in (assistant("<think>\nPonder.\n</think>\n\nDone."), assistant("Done.", reasoning_content="Ponder.")):
        rows = [{"messages": [user("q"), reply]}]
        (example,), data = examples(d.SupervisedDM, rows, model_name=tiny, **options)
        (tokens,) = example.sequences
        prompt = data.tokenizer.apply_chat_template(
            [user("q")], add_generation_prompt=True, tokenize=False, chat_template=data.hparams.chat_template
        )
        assert text_of(data, tokens).startswith(prompt) and text_of(data, tokens).count("<think>") == 1
        assert "Ponder.\n</think>\n\nDone." in trained_text(data, tokens)
    assert ("Ponder" in trained(d.SupervisedDM, rows, reasoning="template", **options)[0]) == (template == "qwen3")


def test_reasoning_is_refused_if_thinking_is_switched_off(read):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    source += "{{ 'assistant: <think></think>' if add_generation_prompt }}"
    rows = [{"messages": [user("q"), assistant("a", reasoning_content="Ponder.")]}]
    assert {"reasoning": "template"} in remedies(read, d.SupervisedDM, rows, chat_template=source)


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_a_thumb_is_for_every_turn_of_a_trajectory(tiny, trained, template):
    options = {"chat_template": template and str(TEMPLATES / f"{template}.jinja")}
    run = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "RESULT"}, assistant("Done.")]
    whole = {"messages": [user("before"), assistant("EARLIER"), user("q"), *run], "label": True}
    rows = [{"prompt": [user("q")], "completion": [*run, user("More?"), assistant("No.")], "label": False}, whole]
    for row in rows:
        text = "".join(trained(d.FeedbackDM, [row], **options))
        assert text.count("moon") == text.count("Done.") == 1 and "RESULT" not in text and "EARLIER" not in text

    model, (found, data) = (
        AutoModelForCausalLM.from_pretrained(tiny),
        examples(d.FeedbackDM, rows, "predict", model_name=tiny, **options),
    )
    expected = [sum(stock_logprobs(model, tokens).sum().item() for tokens in own.sequences) for own in found]
    assert [result["logprob"] for result in predict(KTO(), data)] == pytest.approx(expected, rel=1e-5)
    assert fit(KTO(), d.FeedbackDM(tiny, rows, **options)).losses == pytest.approx([0.5], abs=1e-4)


@pytest.mark.parametrize("name", ["scores", "rewards"])
def test_an_evaluations_output_trains_as_its_input_did(cli, read, shallow, name):
    rows = [{name: row.pop("scores"), **row} for row in groups(4)]
    flags = ["--data=GroupDM", "--data.model_name", save_classifier("scorer", shallow), "--output=out.jsonl"]
    cli("test", *flags, "--data.test_data", write_jsonl("in.jsonl", rows))
    assert plain(read(d.GroupDM, "out.jsonl")) == plain(read(d.GroupDM, rows))
    assert all(len(line["predicted_rewards"]) == len(line[name]) for line in read_jsonl("out.jsonl"))


@pytest.mark.parametrize("columns", [{"messages": "traj"}, {"prompt": "traj", "system": "note"}])
def test_our_samples_read_the_same_under_any_stored_columns(cli, read, tiny, columns):
    rows = [{"traj": [user("q"), assistant("old"), user("r"), assistant("older")], "note": "Be brief."}]
    flags = [
        "--data=GroupDM",
        f"--data.model_name={tiny}",
        f"--data.columns={json.dumps(columns)}",
        "--max_new_tokens=2",
    ]
    cli("generate", *flags, "--data.predict_data", write_jsonl("in.jsonl", rows), "--samples=2", "--temperature=1")
    stored, own = (plain(read(d.GroupDM, "samples.jsonl", split="predict", columns=c)) for c in (columns, None))
    assert stored == own


def test_a_folder_is_read_with_its_subfolders_or_refused(read):
    rows = pairs(6)
    for at, name in enumerate(
        [
            "data/a.jsonl",
            "data/b/c.jsonl",
            "data/b/d/e.json",
            "parts/train/0.jsonl",
            "parts/test/0.jsonl",
            "data/.git/x.jsonl",
        ]
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(name, [rows[at]])
    for name in ("README.md", "LICENSE", "notes.txt", "make.py"):
        Path("data", name).write_text("Words.")
    assert plain(read(d.PreferenceDM, "data")) == plain(read(d.PreferenceDM, rows[:3]))
    assert plain(read(d.PreferenceDM, "parts", split="test")) == plain(read(d.PreferenceDM, rows[4:5]))
    Path("data/b/more.jsonl.xz").write_text("")
    with pytest.raises(d.PacklightError, match=r"more.jsonl.xz: unknown file type.*glob"):
        read(d.PreferenceDM, "data")


def report(cli, tiny, rows, *flags, **options):
    path = write_jsonl("in.jsonl", rows)
    text = cli(
        "inspect",
        "--data=PreferenceDM",
        f"--data.model_name={tiny}",
        f"--data.train_data={path}",
        "--json",
        *flags,
        **options,
    )
    return text if options else json.loads(text)["splits"]["train"]


@pytest.mark.parametrize(
    "flag",
    [
        "defaults={system: You are helpful, and honest.}",
        "relabel={margin: {0:true}}",
        "where={subset: A, B}",
        "defaults={system: Say: no}",
    ],
)
def test_text_that_yaml_would_cut_is_refused_with_its_quoting(cli, tiny, flag):
    assert "double quotes" in report(cli, tiny, pairs(1), f"--data.{flag}", fails=True)
    Path("a.yaml").write_text("data:\n  init_args:\n    " + flag.replace("=", ": ", 1))
    assert "a.yaml" in report(cli, tiny, pairs(1), "--config=a.yaml", fails=True)


def test_text_that_yaml_would_retype_stays_as_typed(cli, tiny):
    rows = [{**row, "batch": batch} for row, batch in zip(pairs(5), ["010", "10", "8", "3.1", "3.10"], strict=True)]
    Path("a.yaml").write_text("data:\n  class_path: PreferenceDM\n  init_args:\n    where:\n      batch: 010\n")
    for flag, kept in [
        ("--data.where={batch: 010}", [0]),
        ("--config=a.yaml", [0]),
        ("--data.train_data={path: in.jsonl, where: {batch: [3.10, 8]}}", [2, 4]),
        ("--data.where={batch: 3.1}", [3]),
    ]:
        assert [shown["row"] for shown in report(cli, tiny, rows, flag)["shown"]] == kept
    for typed in ("1.10", "no", "12:30", '"Note: be brief, {always}."'):
        (shown,) = report(cli, tiny, pairs(1), f"--data.defaults={{system: {typed}}}")["shown"]
        assert shown["sequences"][0]["text"][0][1].startswith("<|im_start|>system\n" + typed.strip('"') + "<|im_end|>")


def test_relabel_names_a_field_under_any_spelling_and_must_apply(read):
    rows = [{"prompt": "q", "completion": "a", "kto_tag": "ja"}]
    assert read(d.FeedbackDM, rows, relabel={"label": {"ja": True}})[0].values["desirable"] == 1
    rows = [{"prompt": "q", "completion": text, "reward": at} for at, text in enumerate("ab")]
    assert read(d.GroupDM, rows, relabel={"score": {0: 5}})[0].values["score"].tolist() == [5, 1]
    (dropping,) = remedies(read, d.GroupDM, rows, relabel={"score": {"low": 5}})
    assert read(d.GroupDM, rows, **dropping) and read(d.GroupDM, rows, split="test", relabel={"score": {"low": 5}})


def test_scores_that_cannot_be_compared_are_refused(read):
    answers = [{"prompt": "q", "completion": text} for text in "abcd"]
    with pytest.raises(d.PacklightError, match=r"row 0.*a rank and others a score"):
        read(d.GroupDM, [answers[0] | {"rank": 1}, answers[1] | {"reward": 0}])
    for name, part in (("a", answers[:2]), ("b", answers[2:])):
        write_jsonl(f"{name}.jsonl", [row | {"reward": at} for at, row in enumerate(part)])
    with pytest.raises(d.PacklightError, match=r"a.jsonl, line 2 and b.jsonl, line 1 are one group"):
        read(d.GroupDM, ["a.jsonl", {"path": "b.jsonl", "weight": 2}])
    lists = [{"id": 1, "prompt": "q", "completions": list(texts)} for texts in ("ab", "cd")]
    assert remedies(read, d.GroupDM, lists, ordered=True, group_by="id")[0] == {"group_by": None}


def test_numbers_that_are_names_stay_as_written(cli, shallow):
    lines = [
        json.dumps(row)[:-1] + f', "version": {own}}}\n'
        for row, own in zip(pairs(3), ("3.1", "3.10", '"3.10"'), strict=True)
    ]
    Path("in.jsonl").write_text("".join(lines))
    flags = ["--data=PreferenceDM", f"--data.model_name={shallow}"]
    table = cli("test", *flags, "--data.test_data=in.jsonl", "--data.metrics_by=version")
    assert re.search(r"3\.1 +1 ", table) and re.search(r"3\.10 +2 ", table)
    cli("predict", *flags, "--data.predict_data=in.jsonl")
    assert re.findall(r'"version": (\S+),', Path("predictions.jsonl").read_text()) == ["3.1", "3.10", '"3.10"']


def test_a_merged_cell_holds_for_its_rows_and_an_error_is_a_bad_row(read):
    sheet = (book := openpyxl.Workbook()).active
    for cells in (["Answers"], ["prompt", "completion", "reward", "note"], ["q", "a", 1, "#N/A"], [None, "b", 0]):
        sheet.append(cells)
    sheet.merge_cells("A1:D1")
    sheet.merge_cells("A3:A4")
    book.save("a.xlsx")
    expected = read(d.GroupDM, [{"prompt": "q", "completions": ["a", "b"], "scores": [1, 0]}])
    assert plain(read(d.GroupDM, "a.xlsx")) == plain(expected)
    sheet["B4"] = "#N/A"
    book.save("a.xlsx")
    with pytest.raises(d.PacklightError, match="row 4, the column 'completion' holds Excel's error #N/A"):
        read(d.GroupDM, "a.xlsx")


def test_a_margin_that_the_loss_does_not_read_is_named(shallow, log):
    for module, is_named in ((RewardModel(), False), (DPO(), True)):
        fit(module, d.PreferenceDM(shallow, [{**row, "margin": 2} for row in pairs(2)]))
        assert ("not read by this model's loss: margin" in log.text) == is_named


@pytest.mark.parametrize(
    "row", [{"prompt": "q", "completion": "a", "image_url": "1.png"}, {"role": "prompter", "text": "q"}]
)
def test_a_row_that_would_be_trained_without_its_meaning_is_a_bad_row(read, row):
    assert len(read(d.SupervisedDM, [row], **remedies(read, d.SupervisedDM, [row])[0])) == 1


@pytest.mark.parametrize("data_class", [d.ArenaDM, d.PreferenceDM])
def test_a_battle_is_cut_at_the_turn_of_its_vote(read, data_class):
    sides = {f"conversation_{own}": [user("q"), assistant(own), user("r"), assistant(own * 2)] for own in "ab"}
    for turn in (1, 2):
        cut = {name: turns[: 2 * turn] for name, turns in sides.items()}
        assert plain(read(data_class, [{**sides, "turn": turn, "winner": "A"}])) == plain(
            read(data_class, [{**cut, "winner": "A"}])
        )


def test_a_decoded_prompt_is_split_into_its_turns_or_refused(read):
    turns = [{"role": "system", "content": "Be brief."}, user("q"), assistant("a"), user("r\ns")]
    rows = [{"input": "system\nBe brief.\nuser\nq\nassistant\na\nuser\nr\ns\nassistant\n", "output": "b"}]
    assert plain(read(d.SupervisedDM, rows)) == plain(read(d.SupervisedDM, [{"prompt": turns, "completion": "b"}]))
    rows = [{"input": "system\n\nBe brief.user\n\nqassistant\n\n", "output": "b"}]
    assert read(d.SupervisedDM, rows, **remedies(read, d.SupervisedDM, rows)[0])


TURNS = [user("q"), assistant("a"), user("r")]
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ponder."}]}
VOTE = {
    "columns": {"response_a": "response1", "response_b": "response2", "winner": "vote"},
    "relabel": {"winner": {-2: "A"}},
}


@pytest.mark.parametrize(
    "data_class, row, options, usual",
    [
        (
            d.GroupDM,
            {"prompt": "q", "chosen": ["a", "b"], "rejected": ["c"]},
            {},
            {"prompt": "q", "completions": [*"abc"], "scores": [1, 1, 0]},
        ),
        (
            d.PreferenceDM,
            {"prompt": "q", "chosen": ["a"], "rejected": ["c"]},
            {},
            {"prompt": "q", "chosen": "a", "rejected": "c"},
        ),
        (
            d.PreferenceDM,
            {"chosen_messages": TURNS[:2], "rejected_messages": [user("q"), assistant("c")]},
            {},
            {"prompt": "q", "chosen": "a", "rejected": "c"},
        ),
        (
            d.PreferenceDM,
            {"context": TURNS, "response1": "b", "response2": "c", "vote": -2},
            VOTE,
            {"prompt": TURNS, "chosen": "b", "rejected": "c"},
        ),
        (
            d.ArenaDM,
            {"context": TURNS, "response1": "b", "response2": "c", "vote": -2},
            VOTE,
            {"history": TURNS[:2], "prompt": "r", "response_a": "b", "response_b": "c", "winner": "A"},
        ),
        (
            d.GSM8KDM,
            {"prompt": [{"role": "system", "content": "s"}, user("q")], "gold": {"truth": "42"}},
            {"columns": {"answer": "gold.truth"}},
            {"system": "s", "question": "q", "answer": "42"},
        ),
        (
            d.SupervisedDM,
            {"input": [user("q")], "output": [THOUGHT, {"type": "message", **assistant("a")}]},
            {},
            {"messages": [user("q"), assistant("a", reasoning_content="Ponder.")]},
        ),
    ],
)
def test_shapes_of_published_files(read, data_class, row, options, usual):
    assert plain(read(data_class, [row], **options)) == plain(read(data_class, [usual]))


def test_several_rejected_replies_point_to_groups(read):
    with pytest.raises(d.PacklightError, match="--data GroupDM"):
        read(d.PreferenceDM, [{"prompt": "q", "chosen": ["a"], "rejected": ["b", "c"]}])


@pytest.mark.parametrize("template", [None, "qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_a_malformed_call_is_kept_as_written_to_be_penalised_but_not_imitated(read, trained, template):
    def run(arguments):
        return {
            "messages": [user("q"), assistant("", tool_calls=[{"function": {"name": "look", "arguments": arguments}}])]
        }

    rows = [run('{"at": "moon"}') | {"reward": 1}, run('{"at": "moon') | {"reward": 0}]
    good, bad = trained(d.GroupDM, rows, chat_template=template and str(TEMPLATES / f"{template}.jinja"))
    assert bad == good.replace('"moon"}', '"moon')
    with pytest.raises(d.PacklightError, match="not valid JSON"):
        read(d.SupervisedDM, rows)


def test_a_reward_model_for_pairs_scores_plain_conversations(cli, shallow):
    cli("fit", *pair_flags(shallow, 4), "--model=RewardModel", *RUN)
    rows = [
        {"messages": TURNS[:2]},
        {"prompt": "q", "completion": "b"},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
    ]
    cli("predict", *LAST, "--data.predict_data", write_jsonl("in.jsonl", rows))
    first, second, pair = read_jsonl("predictions.jsonl")
    assert [first["reward"], second["reward"]] == pytest.approx(
        [pair["chosen_reward"], pair["rejected_reward"]], abs=1e-5
    )
    assert first.keys() == {"messages", "row", "reward"}


def test_a_huge_group_is_refused_before_any_answer_is_read(read):
    with pytest.raises(d.PacklightError, match="100000 answers; max_group_size is 64"):
        read(d.GroupDM, [{"prompt": "q", "completions": [None] * 100_000, "scores": [0] * 100_000}])


def test_a_file_of_which_nine_tenths_are_dropped_is_refused_unless_the_user_dropped_them(read):
    rows = [
        {**row, "rejected": row["chosen"], "kind": at} if at else {**row, "kind": 0} for at, row in enumerate(pairs(10))
    ]
    (going_on,) = remedies(read, d.PreferenceDM, rows)
    assert [len(read(d.PreferenceDM, rows, **way)) for way in (going_on, {"where": {"kind": [0, 1]}})] == [1, 1]
    assert len(read(d.PreferenceDM, rows[:9])) == 1


@pytest.mark.parametrize(
    "file, data_class, options, count",
    [
        ("unwanted_rows", d.SupervisedDM, {}, 2),
        ("reasoning_in_last_reply", d.SupervisedDM, {}, 2),
        ("responses_reasoning_item", d.SupervisedDM, {}, 1),
        ("thumb_on_trajectory", d.FeedbackDM, {}, 2),
        ("battle_judged_at_turn_1", d.PreferenceDM, {}, 2),
        ("battle_judged_at_turn_1", d.ArenaDM, {}, 2),
        ("sides_as_messages", d.PreferenceDM, {}, 1),
        (
            "prompt_as_messages_gsm8k",
            d.GSM8KDM,
            {"columns": {"question": "prompt", "answer": "reward_model.ground_truth"}},
            1,
        ),
        *(
            (name, d.GroupDM, {}, 1)
            for name in ("rollout_dump_decoded_prompt", "several_rejected", "malformed_call_in_bad_rollout")
        ),
        *(
            (name, d.SupervisedDM, {}, 0)
            for name in ("turn_weights", "numeric_thumbs", "image_url_column", "lone_message_with_role")
        ),
        *((name, d.ProcessRewardDM, {}, 0) for name in ("outcome_as_step_label", "first_error_from_one")),
        ("ranks_beside_rewards", d.GroupDM, {}, 0),
    ],
)
def test_reported_files_open_or_are_refused_with_their_line_and_a_flag(read, file, data_class, options, count):
    path = shared(f"faults/{file}.jsonl")
    if count:
        assert len(read(data_class, path, **options)) == count
    else:
        with pytest.raises(d.PacklightError, match=rf"{file}.jsonl, line \d.*--data\.(?!bad_rows)"):
            read(data_class, path, **options)


def test_outcomes_of_one_and_minus_one_are_not_taken_for_steps(read):
    rows = [{"problem": f"Q{n}", "steps": ["a", "b"], "label": (-1) ** n} for n in range(12)]
    with pytest.raises(d.PacklightError, match=r"1 or -1.*outcome: label"):
        read(d.ProcessRewardDM, rows)
    found = read(d.ProcessRewardDM, rows, columns={"outcome": "label"})
    assert [list(example.values["step_labels"]) for example in found[:2]] == [[1, 1], [0, 0]]


def test_an_empty_index_means_that_no_step_is_wrong(read):
    rows = [{"problem": f"Q{index}", "steps": ["a", "b"], "mistake_index": index} for index in (None, 0)]
    assert [list(example.values["step_labels"]) for example in read(d.ProcessRewardDM, rows)] == [[1, 1], [0]]


ONE = {"prompt": "Q", "completion": "A"}


@pytest.mark.parametrize(
    "data_class, row, message",
    [
        (d.SupervisedDM, ONE | {"thumbs": -1}, "may mark a bad reply"),
        (d.SupervisedDM, ONE | {"feedback": "thumbs_down"}, "may mark a bad reply"),
        (d.SupervisedDM, ONE | {"sampleWeight": 0}, "zero_weight"),
        (d.SupervisedDM, ONE | {"imageUrl": "a.png"}, "text only"),
        (d.SupervisedDM, {"text": "Help me.", "author": "user"}, "one message"),
        (
            d.SupervisedDM,
            ONE | {"completion": "A\nuser\n<tool_response>1</tool_response>\nassistant\nB"},
            "tool's answer",
        ),
        (d.GroupDM, {"prompt": "Q", "completions": ["A", "B"], "scores": [1, 0], "weights": [1, 0]}, "weights"),
        (
            d.GroupDM,
            {"prompt": "Q", "completions": [{"text": t, "score": n, "weight": n} for n, t in enumerate("AB")]},
            "one weight",
        ),
    ],
)
def test_other_spellings_are_not_trained_in_silence(read, data_class, row, message):
    with pytest.raises(d.PacklightError, match=message):
        read(data_class, [row])


def test_a_label_that_is_the_completion_is_no_thumb(trained):
    rows = [{"prompt": f"Q {label}", "label": label} for label in ("positive", "negative")]
    assert [text[:8] for text in trained(d.SupervisedDM, rows, columns={"completion": "label"})] == [
        "positive",
        "negative",
    ]


def test_lists_in_the_cells_of_a_table_are_not_one_reply(read):
    Path("rows.csv").write_text("""prompt,chosen,rejected\nQ,['42'],"['41', '40']"\n""")
    with pytest.raises(d.PacklightError, match="--data GroupDM"):
        read(d.PreferenceDM, "rows.csv")
    assert len(read(d.GroupDM, "rows.csv")[0].sequences) == 3


@pytest.mark.parametrize("text", ["user\nQ\nassistant", "user\r\nQ\r\nassistant\r\n"])
def test_a_decoded_prompt_may_be_stripped_or_have_other_line_ends(read, text):
    assert plain(read(d.SupervisedDM, [{"input": text, "output": "A"}])) == plain(read(d.SupervisedDM, [ONE]))


def test_a_splits_folder_outranks_the_words_in_its_files_names(read):
    Path("data/train").mkdir(parents=True)
    for number, name in enumerate(("a", "unit_test_tasks")):
        write_jsonl(f"data/train/{name}.jsonl", pairs(2, number))
    assert len(read(d.PreferenceDM, "data")) == 4


def test_a_hash_in_a_typed_text_is_not_cut_off_as_a_comment(cli, tiny):
    assert "as a comment" in cli("inspect", *pair_flags(tiny, 2), "--data.defaults", "system: You are #1", fails=True)
