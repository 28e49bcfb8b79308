"""No question is both trained on and held out, and training loses only rows that give an evaluated one away."""

import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import datamodules as d
from datamodules.resume.run_record import RunRecord
from datamodules.splitting.holdout import Holdout
from tasks import DPO, SFT, Backbone, RewardModel, add_reference
from tests.cli.flags import LAST, RUN
from tests.helpers import (
    assistant,
    fit,
    metric,
    pair_flags,
    pairs,
    read_jsonl,
    shared,
    thumbs,
    trainer,
    user,
    write_jsonl,
)


def sides(data, splits=("train", "val")):
    return [set(data.prepared_splits[split].row_numbers.tolist()) for split in splits]


def spelled(text, rng):
    return rng.choice([text, text.upper(), f"  {text}\n", text.replace(" ", "  ")])


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.sampled_from(["", "Hi", "Hola", "Answer all my questions in a word."]), st.booleans())
def test_no_conversation_is_on_both_sides_and_the_share_is_kept(tiny, seed, opening, folds):
    """A conversation has a row for each turn, in any spelling and with any system turn. Most have the same opening."""
    rng, rows = random.Random(seed), []
    for number in range(60):
        turns = [user(opening), assistant("Go on.")] if opening and number % 5 else []
        for step in range(rng.randint(1, 3)):
            turns = [*turns, user(f"Tell me of {number}." if step == 0 else "And then?"), assistant(f"{rng.random()}")]
            system = [{"role": "system", "content": f"Be {rng.random()}."}] * rng.randint(0, 1)
            said = [{**turn, "content": spelled(turn["content"], rng)} for turn in turns]
            rows.append({"messages": system + said, "id": number})
    rng.shuffle(rows)
    options = {"folds": 5, "fold": seed % 5} if folds else {"val_fraction": 0.2}
    train, val = sides(d.SupervisedDM(tiny, rows, **options))
    assert not {rows[row]["id"] for row in train} & {rows[row]["id"] for row in val}
    assert len(train) + len(val) == len(rows) and len(val) / len(rows) == pytest.approx(0.2, abs=0.03)


def in_english(number, rng):
    options = [f"{word} {number % 7}" for word in ("red", "green", "blue", "grey")]
    rng.shuffle(options)
    return f"Look at box {number}. Which colour is it?\n" + "\n".join(map("{}. {}".format, "ABCD", options))


def in_chinese(number, rng):
    return f"\u7b2c{number}\u4e2a\u76d2\u5b50\u662f\u4ec0\u4e48\u989c\u8272\uff1f" + "".join(
        rng.sample("\u7ea2\u7eff\u84dd\u7070", 4)
    )


TEMPLATES = [
    "Task {k}: {question}",
    "Task {k}.<question>{question}</question>",
    "You are helper {k}. Work in style {k}. Question: {question}",
    "{question}\nReply in manner {k}.",
    'Read text {k} well!\n"{question}"\nNow do step {k}.',
    "\u8bf7\u56de\u7b54\u95ee\u9898{k}\uff1a{question}",
    "\u6a21\u677f{k}\u3002\u95ee\u9898:{question}",
]


@settings(max_examples=30)
@given(
    st.integers(0, 10**6),
    st.sampled_from([in_english, in_chinese]),
    st.sampled_from(TEMPLATES),
    st.sampled_from([2, 4, 12, 25]),
    st.booleans(),
)
def test_no_question_is_on_both_sides_under_any_template_or_order_of_options(tiny, seed, ask, template, count, folds):
    rng, rows = random.Random(seed), []
    for number in range(40):
        for k in rng.sample(range(count), rng.randint(count * 3 // 4, count)):
            prompt = spelled(template.format(k=k, question=ask(number, rng)), rng)
            rows.append({"prompt": prompt, "completion": "A", "id": number})
    rng.shuffle(rows)
    options = {"folds": 5, "fold": seed % 5} if folds else {}
    train, val = sides(d.SupervisedDM(tiny, rows, **options))
    assert not {rows[row]["id"] for row in train} & {rows[row]["id"] for row in val}
    assert len(train) + len(val) == len(rows) and len(val) / len(rows) == pytest.approx(
        0.2 if folds else 0.05, abs=0.02
    )


@pytest.mark.parametrize("label", ["{}. ", "{}) ", "({}) ", "- "])
def test_options_and_a_passage_may_stand_before_their_question_in_any_order(tiny, label):
    rng, rows = random.Random(0), []
    for number in range(40):
        for _ in range(4):
            options = rng.sample([f"{word} {number}" for word in ("red", "green", "blue", "grey")], 4)
            listed = "\n".join(label.format(letter) + option for letter, option in zip("ABCD", options, strict=True))
            parts = rng.sample([listed, f"Box {number} is here.", f"Which colour has lid {number}?"], 3)
            rows.append({"prompt": "\n".join(parts), "completion": "A"})
    train, val = sides(d.SupervisedDM(tiny, rows, val_fraction=0.2))
    assert len(val) == 32 and {row // 4 for row in train}.isdisjoint(row // 4 for row in val)


def test_few_questions_in_many_templates_stay_together(tiny):
    rows = [{"prompt": f"In style {k}: What is box {n}?", "completion": "A"} for n in range(20) for k in range(25)]
    _, val = sides(d.SupervisedDM(tiny, rows))
    assert len({row // 25 for row in val}) == 1 and len(val) == 25


@pytest.mark.parametrize(
    "change", [(". How", ".How"), (" has ", "\nhas "), ("\u00e9", "e\u0301"), (",", "\uff0c")], ids=ascii
)
def test_spacing_and_unicode_forms_do_not_part_a_question_from_itself(tiny, change):
    asked = [f"Well, Zo\u00e9 has {n} apples. How many?" for n in range(40)]
    rows = [{"prompt": prompt, "completion": "A"} for own in asked for prompt in (own, own.replace(*change))]
    train, val = sides(d.SupervisedDM(tiny, rows, val_fraction=0.2))
    assert len(val) == 16 and {row // 2 for row in train}.isdisjoint(row // 2 for row in val)


@pytest.mark.parametrize("options, count", [({}, 3), ({"folds": 5}, 12)], ids=str)
def test_a_few_instructions_with_many_inputs_still_give_a_validation(tiny, options, count):
    rows = [{"instruction": f"Do task {n % 3}.", "input": f"On {n}", "output": "Done."} for n in range(60)]
    assert len(sides(d.SupervisedDM(tiny, rows, **options))[1]) == count


SHOTS = [user("What is 1+1?"), assistant("2"), user("What is 2+2?"), assistant("4")]
OPENING_ALIKE = {
    "few-shot turns": lambda n: {"messages": [*SHOTS, user(f"What is {n}+7?"), assistant(f"{n + 7}")]},
    "few-shot text": lambda n: {"prompt": f"Q: What is 1+1?\nA: 2\n\nQ: What is {n}+7?\nA:", "completion": "So."},
    "opener": lambda n: {"messages": [user("Hallo"), assistant("Hallo!"), user(f"Wo ist {n}?"), assistant("Da.")]},
    "opener in a line": lambda n: {"prompt": "\u4f60\u597d\u3002" + f"{n}" * (n > 0), "completion": "So."},
    "instruction": lambda n: {"instruction": f"Do task {n % 9}.", "input": f"On {n}." * (n > 8), "output": "Done."},
    "passage": lambda n: {"system": f"Passage {n}.", "prompt": f"Do task {n % 9} on it.", "completion": "Done."},
    "passage in a column": lambda n: {"context": f"Passage {n}.", "prompt": "Sum it up.", "completion": "Done."},
    "tools": lambda n: {"prompt": "Go.", "completion": "No.", "tools": [{"name": f"tool{n}"}]},
    "tool result": lambda n: {
        "messages": [
            user("Do the next task."),
            assistant("", tool_calls=[{"function": {"name": "next"}}]),
            {"role": "tool", "content": f"Task {n}."},
            assistant("Done."),
        ]
    },
}


@pytest.mark.parametrize("kind", OPENING_ALIKE)
@settings(max_examples=3)
@given(st.integers(0, 10**6), st.integers(1, 30))
@pytest.mark.sampled(3)
def test_a_random_split_of_rows_that_open_alike_loses_no_row_and_can_be_held_out(tiny, kind, seed, count):
    rows = list(map(OPENING_ALIKE[kind], range(120)))
    random.Random(seed).shuffle(rows)
    assert len(d.SupervisedDM(tiny, rows[count:], rows[:count]).dataset("train")) == 120 - count
    assert len(d.SupervisedDM(tiny, rows, rows[:count]).dataset("train")) == 120 - count
    if kind != "tools":  # Those rows all have one request and no other sentence.
        assert 0.1 <= len(sides(d.SupervisedDM(tiny, rows, val_fraction=0.15))[1]) / 120 <= 0.24


@pytest.mark.parametrize(
    "data_class, row",
    [
        (d.CriticDM, {"continuation": "So.", "rating": 1}),
        (d.ArenaDM, {"response_a": "a", "response_b": "b", "winner": "tie"}),
        (d.ProcessRewardDM, {"completions": ["So."], "labels": [True]}),
    ],
)
def test_a_passage_tells_rows_apart_also_in_a_task_without_a_template(tiny, data_class, row):
    rows = [{"context": f"Passage {n}.", "prompt": "Is it so?", **row} for n in range(12)]
    assert sides(data_class(tiny, rows[:10], rows[8:]), ["train"]) == [set(range(8))]


def test_a_row_that_contains_an_evaluated_prompt_with_its_reply_is_dropped(tiny):
    first, second, third = ([user(f"Ask {n}"), assistant(f"Say {n}")] for n in range(3))
    other = [user("Ask 0"), assistant("No")]
    chats = [[*first, *third], [*third, *second], [*other, *third], third, other]
    data = d.SupervisedDM(tiny, [{"messages": chat} for chat in chats], [{"messages": first}, {"messages": second}])
    assert sides(data, ["train"]) == [{2, 3}]
    steps = [("Why?\n", "One."), ("Why?\nOne.\n", "Two."), ("Why?\nOne. Two. ", "Three."), ("Why?\nNo.\n", "Two.")]
    rows = [{"prompt": prompt, "continuation": step, "rating": 1} for prompt, step in steps]
    assert sides(d.CriticDM(tiny, rows[1:], rows[:1]), ["train"]) == [{2}]


def test_only_a_system_turn_that_most_of_a_file_shares_is_ignored(tiny):
    def row(system, number):
        return {"system": system, "prompt": f"Ask {number}", "completion": "So."}

    usual, mixed = [row("Be kind.", n) for n in range(4)], [row(f"Be {n}.", n) for n in range(4)]
    assert sides(d.SupervisedDM(tiny, usual, [row("Be brief.", 0), row("Be brief.", 1)]), ["train"]) == [{2, 3}]
    assert sides(d.SupervisedDM(tiny, mixed, [row("Be 0.", 0), row("Be 0.", 1)]), ["train"]) == [{1, 2, 3}]


def test_an_evaluated_few_shot_example_drops_nothing_and_is_reported_as_seen(shallow):
    rows = list(map(OPENING_ALIKE["few-shot turns"], range(30)))
    data = d.SupervisedDM(shallow, rows, [{"messages": SHOTS[2:]}, rows[0], OPENING_ALIKE["opener"](0)])
    fit(module := SFT(), data, max_steps=1, val_check_interval=1)
    assert len(data.dataset("train")) == 29
    assert module.trainer.callback_metrics["val/examples/seen_in_training"] == 1


def test_the_readable_rows_of_bad_test_data_are_kept_out(tiny):
    rows = pairs(12)
    test = [*rows[:3], {"prompt": rows[3]["prompt"], "chosen": "only one side"}, {"prompt": "Of nothing"}]
    for name, broken in (("a.jsonl", "{"), ("b.json", "")):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in test) + broken)
        data = d.PreferenceDM(tiny, rows, test_data=name, val_fraction=0)
        assert sides(data, ["train"]) == [set(range(3, 12))]
        with pytest.raises(d.PacklightError, match="line 4"):
            data.dataset("test")
    unlabelled = [{"prompt": row["prompt"]} for row in rows[:5]]
    assert len(d.SupervisedDM(tiny, thumbs(12)[::2], test_data=unlabelled, val_fraction=0).dataset("train")) == 3
    Path("c.json").write_text(json.dumps(rows)[:-40])
    with pytest.raises(d.PacklightError, match=r"cannot be kept out of training.*c.json, line 1.*test_data null"):
        d.PreferenceDM(tiny, rows, test_data="c.json").dataset("train")


def test_a_checkpoint_keeps_its_held_out_rows_whatever_the_rule_would_choose(shallow, monkeypatch):
    """This stands for a later release with another rule. A reference that the program has added follows the rows."""
    rows = pairs(20)
    fit(module := DPO(), first := d.PreferenceDM(shallow, rows, val_fraction=0.2), max_steps=1)
    module.trainer.save_checkpoint("first.ckpt")
    monkeypatch.setattr(Holdout, "rows", lambda self, train: train.numbers < 3)
    data = d.PreferenceDM(shallow, rows, val_fraction=0.2)
    add_reference(data, Backbone(AutoModelForCausalLM.from_pretrained(shallow)))
    references = {
        e.row: e.values["reference_logprobs"].tolist() for name in ("train", "val") for e in data.dataset(name)
    }
    assert sides(data) != sides(first)
    data.follow_run(RunRecord.read(torch.load("first.ckpt")))
    assert sides(data) == sides(first)
    assert all(e.values["reference_logprobs"].tolist() == references[e.row] for e in data.dataset("train"))
    assert len(fit(DPO(), d.PreferenceDM(shallow, rows, val_fraction=0.2), ckpt_path="first.ckpt").rows) == 1


def test_steps_stay_with_their_question_unless_the_exact_prompt_is_asked_for(tiny):
    rows = [
        {
            "prompt": f"What is {n} + 1?" + "".join(f"\nStep {k}." for k in range(step)),
            "continuation": "So.",
            "rating": 1,
        }
        for n in range(20)
        for step in range(4)
    ]
    for by, is_whole in (("conversation", True), ("prompt", False)):
        train, val = sides(d.CriticDM(tiny, rows, val_fraction=0.2, holdout_by=by))
        assert len(val) == 16 and {row // 4 for row in train}.isdisjoint(row // 4 for row in val) == is_whole


def test_a_task_that_is_all_in_the_system_turn_can_be_held_out(tiny):
    rows = [
        {"system": f"Name river {number}.", "prompt": "Please begin now.", "completion": "a"} for number in range(40)
    ]
    assert len(sides(d.SupervisedDM(tiny, rows))[1]) == 2


def test_groups_that_share_a_prompt_stay_together(tiny):
    """Group n has the prompts n // 2 * 3 + n % 2 and the next, so each two groups are linked by one."""
    rows = [
        {"uid": n, "prompt": f"Task {n // 2 * 3 + n % 2 + k}", "completion": str(k), "reward": k}
        for n in range(40)
        for k in range(2)
    ]
    train, val = sides(d.GroupDM(tiny, rows, group_by="uid", val_fraction=0.3))
    assert len(val) == 12 and {row // 4 for row in train}.isdisjoint(row // 4 for row in val)


def test_a_column_decides(tiny):
    rows = [{**row, "task": [n % 10, f"{n % 10}", float(n % 10)][n % 3]} for n, row in enumerate(pairs(40))]
    train, val = sides(data := d.PreferenceDM(tiny, rows, holdout_by="task", val_fraction=0.2))
    assert len(val) == 8 and {row % 10 for row in train}.isdisjoint(row % 10 for row in val)
    assert data.inspect()["splits"]["train"]["unread_columns"] == []
    data = d.PreferenceDM(tiny, rows, test_data=[{**pairs(1, 9)[0], "task": 3}], holdout_by="task", val_fraction=0)
    assert sides(data, ["train"]) == [{row for row in range(40) if row % 10 != 3}]
    for fraction in (0.2, 0):  # With nothing held out, only a checkpoint needs the column, and that is too late.
        with pytest.raises(d.PacklightError, match=r"row 0 has no value in the column 'tusk'.*prompt, chosen"):
            d.PreferenceDM(tiny, rows, holdout_by="tusk", val_fraction=fraction).dataset("train")


def first_request(row):
    turns = (
        row.get("chosen") if isinstance(row.get("chosen"), list) else row.get("messages") or row.get("conversations")
    )
    asked = (
        turn.get("content") or turn.get("value")
        for turn in turns or ()
        if turn.get("role", turn.get("from")) in ("user", "human")
    )
    return " ".join((next(asked, None) or row.get("prompt") or row["question"]).lower().split())


@pytest.mark.parametrize(
    "data_class, file, key, options",
    [
        (d.CriticDM, "critic/prm800k_steps.jsonl", lambda row: row["prompt"][:40], {}),
        (d.ProcessRewardDM, "process_reward/prm800k_steps.jsonl", first_request, {}),
        (d.PreferenceDM, "preference/hh_helpful.jsonl", first_request, {}),
        (d.GroupDM, "groups/gsm8k_rollouts.jsonl", first_request, {}),
        (d.FeedbackDM, "feedback/thumbs.json", first_request, {}),
        (d.SupervisedDM, "chat/sharegpt_tools.json", first_request, {}),
        (
            d.SupervisedDM,
            "groups/tau_airline.jsonl",
            lambda row: row["task_id"],
            {"holdout_by": "task_id", "columns": {"messages": "traj"}},
        ),
    ],
    ids=["critic", "steps", "hh", "rollouts", "thumbs", "tools", "tau"],
)
@pytest.mark.sampled(2)
def test_real_files_do_not_leak(like_the_default, data_class, file, key, options):
    path = shared(f"data/{file}")
    rows = read_jsonl(path) if path.endswith("l") else json.loads(Path(path).read_text())
    train, val = sides(data_class(like_the_default, path, val_fraction=0.1, **options))
    assert not {key(rows[row]) for row in train} & {key(rows[row]) for row in val}
    assert len(val) / (len(train) + len(val)) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("data_class, make", [(d.PreferenceDM, pairs), (d.FeedbackDM, thumbs)])
def test_training_rows_that_are_evaluated_are_dropped_and_counted(tiny, data_class, make):
    rows = make(12)
    val, test = [{**rows[0], "prompt": rows[0]["prompt"].upper(), "system": "Be brief."}], rows[10:]
    data = data_class(tiny, rows, val, test)
    assert sides(data, ["train"]) == [set(range(1, 10))]
    report = data.inspect()["splits"]
    assert (report["train"]["rows"], report["train"]["dropped"]) == (12, {"also_in_evaluation": 3})
    assert not any("also in train" in warning for split in report.values() for warning in split["warnings"])
    assert len(data_class(tiny, rows, val, test, overlap="allow").dataset("train")) == 12
    with pytest.raises(d.PacklightError, match=r"also_in_evaluation.*--data.overlap is allow"):
        data_class(tiny, rows, rows).dataset("train")


def test_the_held_out_rows_do_not_depend_on_the_test_data(tiny):
    rows = pairs(40)
    assert sides(d.PreferenceDM(tiny, rows))[1] == sides(d.PreferenceDM(tiny, rows, test_data=rows[:9]))[1]


def test_a_checkpoint_reports_apart_the_rows_that_it_was_trained_on(cli, shallow):
    cli("fit", *pair_flags(shallow, 8), "--data.val_fraction=0", "--model.lr=1e-2", *RUN)
    fresh = [{**row, "prompt": f"New {row['prompt']}"} for row in pairs(5, 1)]
    cli("test", *LAST, "--data.test_data", write_jsonl("fresh.jsonl", fresh), "--trainer.default_root_dir=alone")
    flags = ["--data.test_data", write_jsonl("mixed.jsonl", [*pairs(3), *fresh]), "--trainer.default_root_dir=mixed"]
    assert "seen_in_training" in cli("test", *LAST, *flags, "--output=out.jsonl")
    assert metric("mixed", "test/examples/seen_in_training") == [3]
    assert metric("mixed", "test/loss/not_seen_in_training") == pytest.approx(metric("alone", "test/loss"), abs=1e-5)
    assert [line.get("seen_in_training") for line in read_jsonl("out.jsonl")] == [True] * 3 + [None] * 5


def test_a_trained_module_does_so_too(shallow):
    fit(module := DPO(), d.PreferenceDM(shallow, pairs(4)))
    data = d.PreferenceDM(
        shallow, test_data=[{**row, "kind": n % 2} for n, row in enumerate(pairs(7))], metrics_by="kind"
    )
    (metrics,) = trainer().test(module, data, verbose=False)
    assert [metrics[f"test/examples/{name}"] for name in ("seen_in_training", 0, 1)] == [4, 2, 1]


@pytest.mark.parametrize("options", [{}, {"packing": "bucketed"}, {"max_tokens": 600}])
def test_a_limited_validation_is_a_fair_sample_and_always_the_same(shallow, options):
    seen = []

    class Noting(RewardModel):
        def validation_step(self, batch):
            seen.append(batch["row"].tolist())

    rows = [{**row, "prompt": f"{'a' if n < 100 else 'b ' * 9} {row['prompt']}"} for n, row in enumerate(pairs(200))]
    fit(Noting(), d.PreferenceDM(shallow, pairs(2), rows, **options), limit_val_batches=4, max_epochs=2)
    assert seen[:4] == seen[4:] and 0.3 < sum(row < 100 for own in seen for row in own) / sum(map(len, seen)) < 0.7


@pytest.mark.parametrize(
    "spell",
    [
        lambda n, k: {"input": f"system\nBe {k}.\nuser\nTell me of {n}.\nassistant\n", "output": "So."},
        lambda n, k: {
            "prompt": f"<|im_start|>system\n{k}<|im_end|>\n<|im_start|>user\nOf {n}?\n<|im_start|>assistant\n",
            "completion": "So.",
        },
        lambda n, k: {"prompt": f"{n}\uff1f" + "\u597d\u3002" * k, "completion": "So."},
        lambda n, k: {"text": [f"A tale of {n}", f"A TALE of {n}\n"][k]},
    ],
    ids=["decoded", "templated", "chinese", "text"],
)
def test_other_spellings_of_one_conversation_stay_together(tiny, spell):
    rows = [spell(n, k) for n in range(30) for k in range(2)]
    verbatim = {"chat_template": "none"} if "<|" in str(rows[0]) else {}
    train, val = sides(d.SupervisedDM(tiny, rows, val_fraction=0.2, **verbatim))
    assert len(val) == 12 and {row // 2 for row in train}.isdisjoint(row // 2 for row in val)


def test_a_stock_request_does_not_make_one_conversation_of_many(tiny):
    on_documents = [{"system": f"Text {n}.", "prompt": f"Do task {n % 6} on it.", "completion": "a"} for n in range(96)]
    asking = [user("Can you help me with something?"), assistant("Yes.")]
    chats = [{"messages": [*asking * (n % 6 == 0), user(f"Tell me of {n}."), assistant("So.")]} for n in range(96)]
    for rows in (on_documents, chats):
        assert len(d.SupervisedDM(tiny, rows[12:], rows[:12]).dataset("train")) == 84


def test_a_model_remembers_its_earlier_runs_under_any_holdout_by(shallow):
    first, second = pairs(4), [{**row, "prompt": f"New {row['prompt']}"} for row in pairs(3, 1)]
    fit(module := DPO(), d.PreferenceDM(shallow, first))
    module.trainer.save_checkpoint("first.ckpt")
    for later, by in ((module, "prompt"), (DPO(init_from="first.ckpt"), "conversation")):
        fit(later, d.PreferenceDM(shallow, second))
        data = d.PreferenceDM(shallow, test_data=[*pairs(6), *second], holdout_by=by)
        assert trainer().test(later, data, verbose=False)[0]["test/examples/seen_in_training"] == 7
