"""Rows that bring the ids which a sampler drew, and rows that say why an answer ended."""

import numpy as np
import pytest

from datamodules import GSM8KDM, FeedbackDM, GroupDM, PacklightError, SupervisedDM
from datamodules.gsm8k import is_right
from tests.helpers import assistant, examples, plain, read_jsonl, shared, text_of, trained_text, user


@pytest.fixture
def row(tokenizer):
    """Two samples whose ids are one for each letter, as no tokenizer would give them."""
    prompt = tokenizer.apply_chat_template([user("Is it? Hint: no")], add_generation_prompt=True)["input_ids"]
    ids = [[*tokenizer.convert_tokens_to_ids(list(text)), tokenizer.eos_token_id] for text in ("the", "other")]
    logprobs = [[-0.5 - at for at in range(len(own))] for own in ids]
    texts = {"prompt": "Is it? Hint: no", "completions": ["the", "other"], "rewards": [1, 0]}
    return texts | {"prompt_ids": prompt, "completion_ids": ids, "completion_logprobs": logprobs, "temperature": 0.7}


def targets(example):
    return [tokens.ids[tokens.supervised].tolist() for tokens in example.sequences]


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


def single(row, at):
    lists = ("completion_ids", "completion_logprobs")
    own = {"completion": row["completions"][at], "reward": row["rewards"][at]} | {n: row[n][at] for n in lists}
    return without(row, "completions", "rewards") | own


def nested(row, *left_out):
    names = {"text": "completions", "token_ids": "completion_ids", "token_logprobs": "completion_logprobs"}
    items = [{name: row[old][at] for name, old in names.items() if name not in left_out} for at in (0, 1)]
    return without(row, *names.values(), "prompt_ids") | {"completions": items, "prompt_token_ids": row["prompt_ids"]}


@pytest.mark.parametrize(
    "shape",
    [
        lambda row: [row],
        lambda row: [single(row, 0), single(row, 1)],
        lambda row: [without(row, "prompt", "completions")],
        lambda row: [without(row, "completions")],
        lambda row: [without(row, "prompt")],
        lambda row: [without(row, "prompt_ids")],
        lambda row: [without(single(row, at), "prompt", "completion") for at in (0, 1)],
        lambda row: [nested(row)],
        lambda row: [without(nested(row, "text"), "prompt")],
        lambda row: [row | {name: row[name][::-1] for name in ("completion_ids", "completion_logprobs")}],
    ],
)
def test_every_shape_gives_the_ids_with_their_log_probs(shallow, row, shape, log):
    (example,), _ = examples(GroupDM, shape(row), model_name=shallow)
    assert [tokens.ids.tolist() for tokens in example.sequences] == [
        row["prompt_ids"] + own for own in row["completion_ids"]
    ]
    assert targets(example) == row["completion_ids"] and "are not read" not in log.text
    assert example.values["sampled_logprobs"].tolist() == np.concatenate(row["completion_logprobs"]).tolist()
    assert example.values["temperature"].tolist() == pytest.approx([0.7, 0.7])


@pytest.mark.parametrize("left_out", [(), ("prompt", "completion"), ("completion",)])
def test_a_thumb_is_for_the_ids_too(shallow, row, left_out):
    rows = [without(single(row, 1), "reward", *left_out) | {"label": True}]
    rows += [row | {name: row[name][1:] for name in row if name.startswith("completion")} | {"label": False}]
    found, _ = examples(FeedbackDM, rows, model_name=shallow)
    assert [targets(example)[0] for example in found] == [row["completion_ids"][1]] * 2


@pytest.mark.parametrize(
    "prompt", ["Is it?", "Hint: no", "Another question", [{"role": "system", "content": "Hm"}, user("Is it? Hint: no")]]
)
def test_an_edited_prompt_gives_way_to_the_text(shallow, row, prompt, log):
    (got,), _ = examples(GroupDM, [row | {"prompt": prompt}], model_name=shallow)
    (expected,), _ = examples(
        GroupDM, [{"prompt": prompt, "completions": row["completions"], "rewards": [1, 0]}], model_name=shallow
    )
    assert plain([got])[0][0] == plain([expected])[0][0] and "sampled_logprobs" not in got.values
    assert "sampled_ids_differ_from_text" in log.text


def test_an_edited_answer_gives_way_alone_and_another_tokenizer_altogether(shallow, row):
    (example,), data = examples(GroupDM, [row | {"completions": ["the", "othe"]}], model_name=shallow)
    assert (
        targets(example)[0] == row["completion_ids"][0] and trained_text(data, example.sequences[1]) == "othe<|im_end|>"
    )
    assert np.isnan(example.values["sampled_logprobs"]).tolist() == [False] * 4 + [True] * len(targets(example)[1])
    foreign = row | {"prompt_ids": [70, 90_000], "completion_ids": [[80_000] * 4, [71] * 6]}
    (example,), data = examples(GroupDM, [foreign], model_name=shallow)
    assert [trained_text(data, tokens) for tokens in example.sequences] == ["the<|im_end|>", "other<|im_end|>"]


def test_a_samplers_own_frame_is_kept(shallow, tokenizer, row):
    chat = [{"role": "system", "content": "Today is Monday."}, user(row["prompt"])]
    row["prompt_ids"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    (example,), data = examples(GroupDM, [row], model_name=shallow)
    assert "Monday" in text_of(data, example.sequences[0]) and targets(example) == row["completion_ids"]


def test_a_turn_that_was_taken_out_of_generates_prompt_is_not_trained_on(shallow, tokenizer, row):
    chat = [{"role": "system", "content": "The answer is 7."}, user(row["prompt"])]
    row |= {"prompt_ids": tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]}
    (example,), data = examples(GroupDM, [row | {"row": 0, "unfinished": [False, False]}], model_name=shallow)
    assert "The answer" not in text_of(data, example.sequences[0])


def test_padding_is_left_out_and_an_echo_of_the_prompt_is_refused(shallow, row, log):
    row = without(row, "completion_logprobs")
    padded = {"prompt_ids": [2, 2, *row["prompt_ids"]], "prompt_mask": [0, 0] + [1] * len(row["prompt_ids"])}
    padded["completion_ids"] = [row["completion_ids"][0] + [2, 2], row["completion_ids"][1][:-1]]
    (example,), _ = examples(GroupDM, [row | padded], model_name=shallow)
    assert example.sequences[0].ids.tolist() == row["prompt_ids"] + row["completion_ids"][0]
    assert "sampled_ids_without_stop_token" in log.text
    echo = {"completion_ids": [row["prompt_ids"] + ids for ids in row["completion_ids"]]}
    with pytest.raises(PacklightError, match="begin with the prompt's ids"):
        examples(GroupDM, [without(row | echo, "completions")], model_name=shallow)


def test_names_of_answers_are_no_token_ids(shallow, log):
    row = {"prompt": "hi", "responses": ["a", "b"], "scores": [1, 0], "response_ids": ["r1", "r2"]}
    assert examples(GroupDM, [row], model_name=shallow)[0] and "not read: response_ids" in log.text


def test_a_label_beside_two_replies_is_ambiguous(shallow, row):
    line = row | {name: row[name][:1] for name in row if name.startswith("completion")}
    rows = [line | {"row": 0, "unfinished": [False], "completion": "old", "label": True}]
    with pytest.raises(PacklightError, match="may be for either"):
        examples(FeedbackDM, rows, model_name=shallow)
    for columns, text in (({"completion": "completions.0"}, "the"), ({"completions": None}, "old")):
        (example,), data = examples(FeedbackDM, rows, model_name=shallow, columns=columns)
        assert trained_text(data, example.sequences[0]) == f"{text}<|im_end|>"


def test_a_worked_answer_that_was_cut_off_gets_no_end_of_turn(shallow):
    (example,), data = examples(
        GSM8KDM, [{"question": "Hi", "answer": "So 3", "finish_reason": "length"}], model_name=shallow
    )
    assert trained_text(data, example.sequences[0]) == "So 3"


def test_a_mask_leaves_out_what_the_model_did_not_draw(shallow, row):
    (example,), _ = examples(GroupDM, [row | {"response_mask": [[1, 0, 1, 1], [1] * 6]}], model_name=shallow)
    assert len(targets(example)[0]) == 3 and example.values["sampled_logprobs"][:3].tolist() == [-0.5, -2.5, -3.5]


def test_log_probs_do_not_outlast_a_cut_of_their_prompt(shallow, row):
    (example,), _ = examples(GroupDM, [row], model_name=shallow, max_length=len(row["prompt_ids"]))
    assert targets(example) == row["completion_ids"] and "sampled_logprobs" not in example.values


@pytest.mark.parametrize("has_text", [True, False])
@pytest.mark.parametrize(
    "change, message",
    [
        ({"completion_ids": [70, 80, 2000, 2, 3, 4]}, "completion_ids.*2000 is not an id in the vocabulary"),
        ({"completion_ids": [70, 80, -100, 2, 3, 4]}, "completion_ids.*-100 is not an id"),
        ({"completion_ids": ["a"] * 6}, "completion_ids.*finite numbers"),
        ({"prompt_ids": [1, 5000]}, "prompt_ids.*5000 is not an id"),
        ({"completion_logprobs": [-1.0]}, "completion_logprobs.*a number for each id"),
        ({"completion_logprobs": [0.5] * 6}, "completion_logprobs.*above 0"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_wrong_ids_and_log_probs_make_a_bad_row_that_is_named(shallow, row, has_text, change, message):
    rows = [
        without(own, *() if has_text else ("prompt", "completion")) for own in (single(row, 0), single(row, 1) | change)
    ]
    with pytest.raises(PacklightError, match=rf"(row|line) \d.*{message}"):
        examples(GroupDM, rows, model_name=shallow)


def test_with_the_recorded_columns_ignored_only_the_text_is_read(shallow, row):
    texts = {name: row[name] for name in ("prompt", "completions", "rewards")}
    whole = row | {"finish_reason": ["length", "stop"]}
    _, old = examples(GroupDM, [whole], model_name=shallow, columns=dict.fromkeys(whole.keys() - texts.keys()))
    _, clean = examples(GroupDM, [texts], model_name=shallow)
    assert old.prepared_splits["train"].digest == clean.prepared_splits["train"].digest


@pytest.mark.parametrize("data_class", [GroupDM, FeedbackDM, SupervisedDM])
@pytest.mark.parametrize("as_messages", [False, True])
@pytest.mark.parametrize(
    "name, ended, cut",
    [
        ("finish_reason", "stop", "length"),
        ("Stop Reason", "end_turn", "max_tokens"),
        ("finishReason", "STOP", "MAX_TOKENS"),
        ("finish_reason", {"type": "stop"}, {"type": "length"}),
        ("stop_reason", None, "length"),
        ("truncated", False, True),
        ("unfinished", 0, 1),
    ],
)
def test_an_answer_that_was_cut_off_gets_no_end_of_turn(shallow, data_class, as_messages, name, ended, cut):
    rows = [
        ({"messages": [user("Hi"), assistant(text)]} if as_messages else {"prompt": "Hi", "completion": text})
        | {name: why, "reward": len(text), "label": True}
        for text, why in (("Done.", ended), ("Let me", cut))
    ]
    found, data = examples(data_class, rows, model_name=shallow)
    assert [trained_text(data, t) for example in found for t in example.sequences] == ["Done.<|im_end|>", "Let me"]


def test_flags_of_generated_answers_say_nothing_of_the_rows_own(shallow):
    own = {"prompt": "Hi", "completion": "Done.", "row": 0}
    rows = [
        own | {"completions": ["Let me"], "unfinished": [True]},
        own | {"generation": "Let me", "unfinished": 1.0},
        own | {"truncated": True},
    ]
    found, data = examples(SupervisedDM, rows, model_name=shallow)
    assert [trained_text(data, example.sequences[0]) for example in found] == ["Done.<|im_end|>"] * 3


@pytest.mark.parametrize("answer_format", ["number", "latex"])
@pytest.mark.parametrize(
    "generation, cue, right",
    [
        ("<think>#### 8</think>It is 7.", "", True),
        ("<think>\\boxed{7}</think>It is 8.", "", False),
        ("<think>It must be 7", "", False),
        ("It must be 7", "assistant\n<think>\n", False),
        ("8?</think>7", "assistant\n<think>\n", True),
        ("It must be 7", "assistant\n<think>\n\n</think>\n\n", True),
        ("<|channel|>analysis<|message|>It is 7", "", False),
        ("<|channel|>analysis<|message|>#### 8<|end|><|channel|>final<|message|>It is 7", "", True),
        ("[THINK]#### 8[/THINK]<answer>7</answer> in 2 steps", "", True),
    ],
)
def test_only_what_follows_the_reasoning_is_graded(generation, cue, right, answer_format):
    assert is_right(generation, "#### 7", answer_format, cue) is right


def test_the_drafts_that_were_met_in_use():
    for row in read_jsonl(shared("faults/answer_inside_reasoning.jsonl")):
        assert is_right(row["generation"], row["answer"], "number") == row["right_reward"]
