"""Nothing that is evaluated shares a conversation with what is trained on."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datamodules as d
from tasks import DPO, RewardModel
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
@pytest.mark.sampled("critic", "tools")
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
