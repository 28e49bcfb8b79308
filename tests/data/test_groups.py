"""The rows of GroupDM and FeedbackDM, and trajectory pairs."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import FeedbackDM, GroupDM, Needs, PacklightError, PreferenceDM
from datamodules.preparing.row_groups import _groups
from tests.data.test_reading import table
from tests.helpers import (
    TEMPLATES,
    assistant,
    examples,
    groups,
    pairs,
    plain,
    rollouts,
    text_of,
    thumbs,
    trained_text,
    user,
    write_jsonl,
)

ANSWERS, SCORES = ["cat", "dog", "cow"], [1, 3, 2]
ROW = {"prompt": "Pet?", "completions": ANSWERS, "scores": SCORES}
CALL = assistant("", tool_calls=[{"function": {"name": "look", "arguments": '{"at": "sky"}'}}])
RESULT = {"role": "tool", "content": "blue"}


def each(make):
    return [make(answer, score) for answer, score in zip(ANSWERS, SCORES, strict=True)]


def tokens_and_order(found):
    """Examples without the size of their scores."""
    return [
        (sequences, np.unique(example.values["score"], return_inverse=True)[1].tolist())
        for (sequences, _), example in zip(plain(found), found, strict=True)
    ]


SHAPES = {
    "rewards": ([{"prompt": [user("Pet?")], "responses": [[assistant(a)] for a in ANSWERS], "rewards": SCORES}], {}),
    "ranks": ([{"instruction": "Pet?", "answers": list(map(assistant, ANSWERS)), "ranks": [3, 1, 2]}], {}),
    "conversations": ([{"completions": [[user("Pet?"), assistant(a)] for a in ANSWERS], "scores": SCORES}], {}),
    "nested": ([{"prompt": "Pet?", "completions": each(lambda a, s: {"Response": a, "overall_score": str(s)})}], {}),
    "nested ranks": ([{"prompt": "Pet?", "answers": each(lambda a, s: {"text": a, "rank": 4 - s})}], {}),
    "nested messages": ([{"prompt": "Pet?", "completions": each(lambda a, s: assistant(a, reward=s))}], {}),
    **{
        f"chosen by {column}": (
            [{"prompt": "Pet?", "completions": each(lambda a, s: {"out": a, "score": -s, "reward": s})}],
            {"columns": {"score": column, "completion": "out"}},
        )
        for column in ("reward", "completions.reward")
    },
    "chosen list": ([{**ROW, "ranks": [1, 2, 3]}], {"columns": {"scores": "scores"}}),
    "answers": (each(lambda a, s: {"prompt": "Pet?", "completion": a, "reward": s, "answers": ["gold"]}), {}),
    "trajectories": (each(lambda a, s: {"messages": [user("Pet?"), assistant(a), user("Bye")], "score": s}), {}),
    "by column": (
        each(lambda a, s: {"prompt": "Pet?", "completion": a, "score": s, "id": [7, "7", 7.0][s - 1]}),
        {"group_by": "ID"},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_group_from_json_and_from_a_table(tiny, shape):
    rows, options = SHAPES[shape]
    expected, data = examples(GroupDM, [ROW], model_name=tiny)
    assert [trained_text(data, tokens) for tokens in expected[0].sequences] == [f"{a}<|im_end|>" for a in ANSWERS]
    Path("a.csv").write_text(table([{**row, "id": 7} for row in rows], ";"))
    for source in (rows, "a.csv"):
        assert tokens_and_order(examples(GroupDM, source, model_name=tiny, **options)[0]) == tokens_and_order(expected)


@pytest.mark.parametrize(
    "rows", [[{"prompt": "Pet?", "completions": ANSWERS}], each(lambda a, _: {"prompt": "Pet?", "completion": a})]
)
def test_ordered_takes_answers_without_scores_as_best_first(tiny, rows):
    found, _ = examples(GroupDM, [*rows, {**ROW, "prompt": "Other?"}], model_name=tiny, ordered=True)
    assert [order for _, order in tokens_and_order(found)] == [[2, 1, 0], [0, 2, 1]]


@pytest.mark.parametrize("max_length", [None, 64])
def test_a_group_of_two_has_the_tokens_of_a_pair(tiny, max_length):
    prompt = {"instruction": "red " * 30, "input": "Pet?", "history": [["Hi", "Hello"]], "system": "Be brief."}
    (pair,), data = examples(
        PreferenceDM, [{**prompt, "chosen": "cat", "rejected": "dog " * 9}], model_name=tiny, max_length=max_length
    )
    rows = [{**prompt, "completion": "cat", "score": 1}, {**prompt, "completion": "dog " * 9, "score": 0}]
    (group,), _ = examples(GroupDM, rows, model_name=tiny, max_length=max_length)
    assert plain([group])[0][0] == plain([pair])[0][0] and group.prompt == pair.prompt
    assert max_length or "brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello" in text_of(
        data, pair.sequences[0]
    )
    assert trained_text(data, pair.sequences[0]) == "cat<|im_end|>" and bool(pair.sequences[0].cut) == bool(max_length)


@given(st.lists(st.integers(0, 5), max_size=30))
def test_groups_are_in_the_order_of_their_first_rows_and_keep_their_own(keys):
    expected = {}
    for row, key in enumerate(keys):
        expected.setdefault(key or f"alone {row}", []).append(row)
    order, bounds = _groups(np.array(keys, np.uint64))
    assert [part.tolist() for part in np.split(order, bounds[1:-1]) if len(part)] == list(expected.values())


def test_scattered_rows_are_grouped_across_files_held_out_by_group_and_accounted_for(tiny):
    whole = [{**row, "prompt": row["prompt"] + " " + "blue " * 200} for row in groups(120)]  # This is several chunks.
    rows = [*rollouts(whole), {"prompt": "alone", "completion": "a", "reward": 1}]
    rows += [{"prompt": "tied", "completion": a, "reward": 1} for a in "ab"]
    rows.insert(5, {"prompt": whole[0]["prompt"], "completion": "no score"})
    files = [write_jsonl("a.jsonl", rows[:100]), write_jsonl("b.jsonl", rows[100:])]
    data = GroupDM(tiny, files, val_fraction=0.2, bad_rows="skip")
    train, val = (list(data.dataset(split)) for split in ("train", "val"))
    assert sorted(map(str, plain(train + val))) == sorted(map(str, plain(examples(GroupDM, whole, model_name=tiny)[0])))
    assert len(val) > 15 and not {e.prompt for e in train} & {e.prompt for e in val}
    for split, found in (("train", train), ("val", val)):
        assert all(data.dataset(split).source_row(e.row).text("prompt") == e.prompt for e in found)
    report = data.inspect()["splits"]
    assert report["train"]["dropped"] == {"bad_row": 1, "no_preference": 3}
    assert report["train"]["places"]["bad_row"][0].startswith("a.jsonl, line 6")
    used = [sum(len(e.sequences) for e in found) for found in (train, val)]
    assert [report["train"]["rows"] - 4, report["val"]["rows"]] == used and sum(used) + 4 == len(rows)


def test_only_the_rows_that_were_cut_count_as_truncated(tiny):
    rows = [{"prompt": "q", "completion": text, "reward": len(text)} for text in ("a", "red " * 90, "bb")]
    assert examples(GroupDM, rows, model_name=tiny, max_length=80)[1].inspect()["splits"]["train"]["truncated"] == 1


def test_every_reply_of_a_trajectory_is_a_target_and_members_may_open_differently(tiny):
    runs = [[user("Sky?"), CALL, RESULT, assistant("Blue."), user("Thanks")], [user("The sky?"), assistant("Red.")]]
    rows = [{"traj": turns, "reward": 1 - at, "task": {"id": 4}} for at, turns in enumerate(runs)]
    (group,), data = examples(GroupDM, rows, model_name=tiny, columns={"messages": "traj"}, group_by="task.id")
    first, second = (trained_text(data, tokens) for tokens in group.sequences)
    assert '"at": "sky"' in first and first.endswith("<|im_end|>Blue.<|im_end|>") and "blue" not in first
    assert second == "Red.<|im_end|>" and "Thanks" not in text_of(data, group.sequences[0])


def test_trajectories_that_open_with_a_greeting_are_grouped_by_their_first_question(tiny):
    rows = [
        {"messages": [assistant("Hello"), user(question), assistant(answer)], "reward": answer == "a"}
        for answer in "ab"
        for question in ("One?", "Two?")
    ]
    found, data = examples(GroupDM, rows, model_name=tiny)
    assert [len(example.sequences) for example in found] == [2, 2] and found[0].prompt != found[1].prompt
    assert trained_text(data, found[1].sequences[0]) == "Hello<|im_end|>a<|im_end|>"


@pytest.mark.parametrize("template", [None, "none"])
def test_an_unfinished_answer_gets_no_end_of_turn(tiny, template):
    row = {**ROW, "completions": ["cat", "dog", ""], "unfinished": [False, True, True]}
    (group,), data = examples(GroupDM, [row], model_name=tiny, chat_template=template)
    assert [trained_text(data, tokens) for tokens in group.sequences] == ["cat<|im_end|>", "dog", "<|im_end|>"]
    assert text_of(data, group.sequences[1]).endswith("dog") and not group.sequences[1].cut


@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_an_answer_that_stops_in_its_reasoning_is_trained_as_it_was_sampled(tiny, template):
    row, file = {"prompt": "q", "completions": ["a", "<think>\nso"], "scores": [1, 0]}, TEMPLATES / f"{template}.jinja"
    (group,), data = examples(GroupDM, [{**row, "unfinished": [0, 1]}], model_name=tiny, chat_template=str(file))
    options = {"chat_template": file.read_text(), "add_generation_prompt": True, "tokenize": False}
    assert (
        text_of(data, group.sequences[1]) == data.tokenizer.apply_chat_template([user("q")], **options) + "<think>\nso"
    )


@pytest.mark.parametrize("template", [None, str(TEMPLATES / "qwen3.jinja")], ids=["own", "qwen3"])
def test_overlong_trajectories_keep_the_same_prompt_and_the_turn_at_which_they_part(tiny, template):
    task = user("red " * 40 + "TASK")
    runs = [[task, assistant("GOOD"), user("stone " * 90), assistant("done")], [task, assistant("BAD")]]
    rows = [{"messages": turns, "reward": -at} for at, turns in enumerate(runs)]
    (group,), data = examples(
        GroupDM, rows, model_name=tiny, max_length=120, overlong="truncate", chat_template=template
    )
    good, bad = (text_of(data, tokens) for tokens in group.sequences)
    assert good.partition("TASK")[0] == bad.partition("TASK")[0] and 0 < good.count("red") < 40
    assert "GOOD" in trained_text(data, group.sequences[0]) and "BAD" in trained_text(data, group.sequences[1])
    assert all(tokens.cut and len(tokens) <= 120 for tokens in group.sequences)
    if template is None:
        pair, _ = examples(
            PreferenceDM, [dict(zip(("chosen", "rejected"), runs, strict=True))], model_name=tiny, max_length=120
        )
        assert plain(pair)[0][0] == plain([group])[0][0]


def test_a_gold_answer_or_a_copy_beside_a_conversation_is_not_its_reply(tiny):
    rows = [{"messages": [user("q"), assistant(answer)], "reward": answer == "a", "label": True} for answer in "ab"]
    for data_class in (GroupDM, FeedbackDM):
        expected = plain(examples(data_class, rows, model_name=tiny)[0])
        for more in ({"output": "42"}, {"answers": ["Paris"]}):
            assert plain(examples(data_class, [row | more for row in rows], model_name=tiny)[0]) == expected


def single(count, **more):
    return [{"prompt": f"q{i}", "completion": "a", "reward": i % 2, **more} for i in range(count)]


@pytest.mark.parametrize(
    "rows, options, message",
    [
        ([{**ROW, "scores": [1, 2]}], {}, "line 1, field 'scores': .* 2 entries for 3 answers"),
        ([{**ROW, "scores": [1, None, 2]}], {}, r"field 'scores\[1\]': the score is missing"),
        ([{**ROW, "scores": [1, float("inf"), 2]}], {}, "not a finite number"),
        ([{"prompt": "q", "completions": ANSWERS}], {}, "score is missing.*--data.ordered true"),
        ([{"prompt": "q", "completions": [{"text": "a", "score": 1}, {"text": "b"}]}], {}, r"completions\[1\].score"),
        ([{"prompt": "q", "completions": [{"body": "a", "score": 1}]}], {}, r"completions\[0\].*found: body, score"),
        ([{**ROW, "ranks": [1, 2, 3]}], {}, r"several score fields \(scores, ranks\).*--data.columns"),
        (single(1, score=1), {}, "several score fields"),
        ([ROW], {"columns": {"scores": "marks"}}, "column 'marks' is missing"),
        ([{"prompt": "q", "chosen": "a"}], {}, "has no answers. Columns found: prompt, chosen"),
        (single(2), {"group_by": "task"}, "there is no column 'task'. Columns found: prompt, completion, reward"),
        (
            single(70, model="gpt"),
            {"group_by": "model", "bad_rows": "skip"},
            "70 rows have model gpt .*max_group_size is 64",
        ),
        ([{"prompt": "q", "completion": "a", "reward": None}], {"ordered": True}, "'reward': the score is missing"),
        ([{**ROW, "old": ANSWERS, "unfinished": [0, 0, 0]}], {"columns": {"completions": "old"}}, "columns null"),
        ([ROW], {"max_group_size": 2}, "3 answers; max_group_size is 2"),
        (single(4), {}, r"4 dropped \(no_preference\).* different scores.*group_by"),
        ([{**ROW, "scores": [1, 1, 1]}], {}, "No example is left.* different scores"),
    ],
)
def test_a_mistake_gets_one_clear_message(tiny, rows, options, message):
    with pytest.raises(PacklightError, match=message):
        examples(GroupDM, write_jsonl("a.jsonl", rows), model_name=tiny, **options)


def test_inspect_shows_sizes_ties_and_length_bias(cli, tiny):
    rows = [{"prompt": f"q{i}", "completions": ["red " * 9, "blue", "red"], "scores": [1, 0, 0]} for i in range(3)]
    rows += [{"prompt": "p", "completions": ["red", "red " * 5], "scores": [1, 0]}, {**ROW, "scores": [2, 2, 2]}]
    flags = ["--data=GroupDM", "--data.model_name", tiny, "--data.train_data", write_jsonl("a.jsonl", rows)]
    report = json.loads(cli("inspect", *flags, "--json", "--html=a.html"))["splits"]["train"]
    assert report["counts"] == {"group_sizes": {"2": 1, "3": 3}, "pairs_of_answers": {"ordered": 7, "tied": 3}}
    assert report["longer_wins"] == pytest.approx(6 / 7) and "Group sizes" in Path("a.html").read_text()
    shown = cli("inspect", *flags)
    assert all(text in shown for text in ("Group sizes: 2: 1, 3: 3", "tied: 3", "Length bias", "(no_preference)"))


def test_with_no_model_a_batch_holds_all_answers_and_a_group_is_one_term(tiny):
    rows = groups(4)
    data = GroupDM(tiny, rows, val_fraction=0, packing="shared")
    (batch,) = data.train_dataloader()
    assert batch["loss_scale"].item() == pytest.approx(1 / 4)
    answers = [
        answer for row in batch["row"] for answer in zip(rows[row]["completions"], rows[row]["scores"], strict=True)
    ]
    for sequence, answer in enumerate(batch["sequence_answer"]):
        text = data.tokenizer.decode(batch["target_ids"][batch["target_sequence"] == sequence])
        assert (text.removesuffix("<|im_end|>"), batch["answer_scores"][answer]) == answers[answer]
    group = batch["answer_example"]
    beats = [
        [a, b] for a, x in enumerate(answers) for b, y in enumerate(answers) if x[1] > y[1] and group[a] == group[b]
    ]
    assert batch["ordered_pairs"].tolist() == beats


def test_a_pair_of_trajectories_trains_every_reply_from_where_they_part(tiny):
    opening = [user("Hi"), assistant("Hello"), user("Sky?")]
    chosen, rejected = (
        [CALL, RESULT, assistant("Blue.")],
        [assistant("Red."), user("Sure?"), assistant("Yes."), user("Oh")],
    )
    rows = [
        {"chosen": opening + chosen, "rejected": opening + rejected},
        {"prompt": opening, "chosen": chosen, "rejected": rejected},
    ]
    (first, second), data = examples(PreferenceDM, rows, model_name=tiny)
    assert plain([first]) == plain([second])
    assert trained_text(data, first.sequences[1]) == "Red.<|im_end|>Yes.<|im_end|>"
    assert "look" in trained_text(data, first.sequences[0]) and "Hello" not in trained_text(data, first.sequences[0])

    transcript = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant: "
    row = {"chosen": transcript + "Blue.", "rejected": transcript + "Red.\n\nHuman: Sure?\n\nAssistant: Yes."}
    assert plain(examples(PreferenceDM, [row], model_name=tiny)[0])[0][0][1] == plain([first])[0][0][1]


def test_pairs_that_part_elsewhere_or_need_more_sequences_are_bad_rows(tiny):
    start = [user("Hi"), assistant("Hello")]
    for other in ([*start, user("b"), assistant("y")], start):
        with pytest.raises(PacklightError, match="do not part at an assistant turn"):
            examples(
                PreferenceDM, [{"chosen": [*start, user("a"), assistant("x")], "rejected": other}], model_name=tiny
            )
    row = {"chosen": [*start, user("a"), assistant("x")], "rejected": [user("Hi"), assistant("Go")]}
    with pytest.raises(PacklightError, match=r"need 3 sequences.*GroupDM"):
        examples(PreferenceDM, [row], model_name=tiny, chat_template=str(TEMPLATES / "qwen3.jinja"))


def test_the_spellings_of_a_thumb(tiny):
    spellings = [(True, False), (1, 0), (1.0, 0.0), ("TRUE", " false"), ("Yes", "no"), ("thumbs up", "Thumbs-Down")]
    rows = [{"prompt": "q", "completion": "a", "label": label} for labels in spellings for label in labels]
    rows += [{"messages": [user("q"), assistant("a")], "kto_tag": tag} for tag in (True, False)]
    found, _ = examples(FeedbackDM, rows, "val", model_name=tiny)
    assert plain(found) == plain(found[:2]) * 7 and [e.values["desirable"][0] for e in found[:2]] == [1, 0]
    for label in (2, -1, "maybe", None):
        with pytest.raises(PacklightError, match="field 'label'"):
            examples(FeedbackDM, [{"prompt": "q", "completion": "a", "label": label}], model_name=tiny)


def test_a_mismatched_reply_is_that_of_the_next_training_row_with_another_prompt(tiny):
    rng = random.Random(0)
    rows = [{**row, "prompt": f"question {rng.randrange(8)}"} for row in thumbs(40)]
    data = FeedbackDM(tiny, rows, val_fraction=0.3)
    train = list(data.dataset("train"))
    assert len(train) < 35 and all(len(example.sequences) == 1 for example in data.dataset("val"))
    mixed = []
    for at, example in enumerate(train):
        other = next(e for e in train[at:] + train if e.prompt != example.prompt)
        mixed.append({**rows[example.row], "completion": rows[other.row]["completion"]})
    expected = plain(examples(FeedbackDM, mixed, "test", model_name=tiny)[0])
    assert [sequences[1:] for sequences, _ in plain(train)] == [sequences for sequences, _ in expected]


def test_examples_that_a_model_does_not_use_are_left_out_of_any_loader(tiny, log):
    data = FeedbackDM(tiny, thumbs(9), val_fraction=0, max_tokens=150, packing="shared")
    data.declare_needs(Needs(select=data.best_sequences))
    assert sorted(row for batch in data.train_dataloader() for row in batch["row"].tolist()) == [0, 2, 4, 6, 8]
    assert "4 examples are left out" in log.text
    dataset, collate = data.dataset("train"), data.collator("train")
    assert collate([dataset[1], dataset[2]])["row"].tolist() == [2] and collate([dataset[1]])["filler"]


def test_a_history_that_the_prompt_holds_adds_nothing(tiny):
    row, history = pairs(1)[0], [user("Hi"), assistant("Hello")]
    whole = {**row, "prompt": [*history, user(row["prompt"])]}
    rows = [whole, {**whole, "history": [["Hi", "Hello"]]}, {**row, "history": history}, row]
    found = plain(examples(PreferenceDM, rows, model_name=tiny)[0])
    assert found[0] == found[1] == found[2] != found[3]
