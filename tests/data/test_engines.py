"""Rollouts as serving engines and trainers write them: stop strings, finish reasons, nested responses and padding."""

import csv
import json
import re

import numpy as np
import pytest
import yaml

from datamodules import GSM8KDM, FeedbackDM, GroupDM, PacklightError, SupervisedDM
from tests.helpers import SMOL, assistant, examples, read_jsonl, shared, trained_text, user, write_jsonl

TEXTS = ("the", "other")


@pytest.fixture
def letters(tokenizer):
    """One id for each letter, as no tokenizer would give them."""
    return lambda text: tokenizer.convert_tokens_to_ids(list(text))


@pytest.fixture
def prompt(tokenizer):
    return tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]


def logprobs_of(ids):
    return [-0.25 * (at + 1) for at in range(len(ids))]


def check_drawn(example, prompt, drawn):
    assert [tokens.ids.tolist() for tokens in example.sequences] == [prompt + ids for ids in drawn]
    assert [tokens.ids[tokens.supervised].tolist() for tokens in example.sequences] == drawn
    assert example.values["sampled_logprobs"].tolist() == [n for ids in drawn for n in logprobs_of(ids)]


def flat(text, ids, **ending):
    return {"text": text, "token_ids": ids, "token_logprobs": logprobs_of(ids)} | ending


def sglang(text, ids, finish_reason=None, stop_reason=None):
    triples = [[logprob, token, None] for logprob, token in zip(logprobs_of(ids), ids, strict=True)]
    reason = {"type": finish_reason, "matched": stop_reason}
    return {"text": text, "output_ids": ids, "meta_info": {"finish_reason": reason, "output_token_logprobs": triples}}


def chat(text, ids, **ending):
    entries = [{"token": "x", "logprob": logprob, "top_logprobs": []} for logprob in logprobs_of(ids)]
    message = assistant(text, refusal=None, tool_calls=[])
    return {"message": message, "token_ids": ids, "logprobs": {"content": entries}} | ending


def legacy(text, ids, **ending):
    logprobs = {"tokens": [f"token_id:{token}" for token in ids], "token_logprobs": logprobs_of(ids)}
    return {"text": text, "logprobs": logprobs} | ending


def offline(text, ids, **ending):
    logprobs = [{str(token): {"logprob": n}} for token, n in zip(ids, logprobs_of(ids), strict=True)]
    return {"text": text, "token_ids": ids, "logprobs": logprobs} | ending


def renamed(answer):
    return {"completion" if name == "text" else name: value for name, value in answer.items()}


def one_each(make):
    return lambda answers: [answer | {"reward": at} for at, answer in enumerate(make(answers))]


def one_row(make):
    return lambda answers: [make(answers) | {"rewards": [0, 1]}]


SHAPES = {
    "flat": one_each(lambda of: map(renamed, of(flat))),
    "lists": one_row(lambda of: {k.replace("text", "completions"): [a[k] for a in of(flat)] for k in of(flat)[0]}),
    "objects": one_row(lambda of: {"completions": of(flat)}),
    "objects and lists": one_row(
        lambda of: {
            "completions": [flat(a["text"], a["token_ids"]) for a in of(flat)],
            "stop_reason": [a["stop_reason"] for a in of(flat)],
        }
    ),
    "sglang": one_each(lambda of: of(sglang)),
    "sglang nested": one_each(lambda of: [{"response": answer} for answer in of(sglang)]),
    "sglang listed": one_row(lambda of: {"responses": of(sglang)}),
    "sglang batch": one_row(lambda of: {"response": of(sglang)}),
    "chat": one_row(lambda of: {"choices": of(chat)}),
    "chat listed": one_row(lambda of: {"completions": of(chat)}),
    "chat nested": one_each(lambda of: [{"response": {"id": "a", "choices": [answer]}} for answer in of(chat)]),
    "completions": one_row(lambda of: {"response": {"choices": of(legacy)}}),
    "offline": one_row(lambda of: {"outputs": of(offline)}),
}


def rows_of(shape, drawn, texts=TEXTS, **ending):
    return SHAPES[shape](lambda form: [form(text, ids, **ending) for text, ids in zip(texts, drawn, strict=True)])


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_its_ids_up_to_a_stop_string_and_its_log_probs(shallow, letters, prompt, shape, log):
    drawn = [letters(text + "[E]") for text in TEXTS]
    rows = rows_of(shape, drawn, finish_reason="stop", stop_reason="[E]")
    for given in ({"prompt": "Hi"}, {"prompt_token_ids": prompt}):
        (example,), _ = examples(GroupDM, [row | given for row in rows], model_name=shallow)
        check_drawn(example, prompt, drawn)
    assert "not read" not in log.text


@pytest.mark.parametrize("shape", ["sglang", "chat nested", "sglang listed", "chat"])
def test_an_engines_finish_reason_holds_for_its_text_too(shallow, letters, shape):
    rows = [row | {"prompt": "Hi"} for row in rows_of(shape, list(map(letters, ("a", "b"))), finish_reason="length")]
    (example,), data = examples(GroupDM, rows, model_name=shallow)
    assert [trained_text(data, tokens) for tokens in example.sequences] == list(TEXTS)


def test_a_response_opens_from_a_table_and_with_a_thumb(shallow, letters, prompt):
    ids = [*letters("the"), 2]
    with open("rows.csv", "w") as file:
        choices = json.dumps([chat("the", ids, finish_reason="stop")])
        csv.writer(file).writerows([("prompt", "choices", "label"), ("Hi", choices, 1)])
    nested = {"response": {"prompt_token_ids": prompt, "choices": [chat("the", ids)]}, "label": 1}
    for rows in ("rows.csv", [nested]):
        (example,), _ = examples(FeedbackDM, rows, model_name=shallow)
        assert example.sequences[0].ids.tolist() == prompt + ids


def test_gold_answers_and_a_trainers_input_ids_are_not_taken_for_a_samples(shallow, letters, prompt):
    drawn = list(map(letters, TEXTS))
    rows = rows_of("sglang", drawn, finish_reason="length")
    rows = [row | {"answers": ["gold"], "input_ids": prompt + ids} for row, ids in zip(rows, drawn, strict=True)]
    check_drawn(examples(GroupDM, rows, model_name=shallow)[0][0], prompt, drawn)


def test_columns_that_only_share_an_engines_names_stay_unread(shallow, log):
    row = {"prompt": "Hi", "completions": TEXTS, "rewards": [0, 1], "choices": [{"text": "A"}], "meta_info": {"a": 1}}
    (example,), data = examples(GroupDM, [row | {"input_ids": [5], "attention_mask": [1]}], model_name=shallow)
    assert trained_text(data, example.sequences[0]) == "the<|im_end|>"
    assert "attention_mask, choices, input_ids, meta_info" in log.text


@pytest.mark.parametrize(
    "tokens, kept, ending",
    [
        (["ing"], "", {"finish_reason": "stop", "stop_reason": "in"}),
        (["ing"], "in", {"finish_reason": "stop", "stop_reason": "in"}),
        (["ing"], "i", {"finish_reason": "stop", "matched_stop": "n"}),
        (["Ċ", "Ċ"], "", {"finish_reason": "stop", "stop_reason": "\n\n"}),
        (list("END"), "", {"stop_reason": "END"}),
        (list("END"), "", {"stop_reason": "stop_sequence", "stop_sequence": "END"}),
        (list("END"), "", {"finish_reason": "stop"}),
        (["!"], "", {"stop_reason": 17}),
    ],
)
@pytest.mark.parametrize("shape", ["flat", "lists"])
def test_a_stop_is_trained_as_drawn(shallow, tokenizer, letters, prompt, shape, tokens, kept, ending):
    drawn = [letters(text) + tokenizer.convert_tokens_to_ids(tokens) for text in TEXTS]
    rows = rows_of(shape, drawn, [text + kept for text in TEXTS], **ending)
    (example,), _ = examples(GroupDM, [row | {"prompt": "Hi"} for row in rows], model_name=shallow)
    check_drawn(example, prompt, drawn)


def test_a_stop_string_does_not_hide_an_edit_or_an_unknown_reason(shallow, letters):
    drawn = [letters(text + "##") for text in TEXTS]
    rows = [row | {"prompt": "Hi"} for row in rows_of("flat", drawn, ("the", "oth"), stop_reason="##")]
    (example,), data = examples(GroupDM, rows, model_name=shallow)
    assert [trained_text(data, tokens) for tokens in example.sequences] == ["the##", "oth<|im_end|>"]
    with pytest.raises(PacklightError, match="'gave_up' is not a known finish reason"):
        examples(GroupDM, [row | {"stop_reason": "gave_up"} for row in rows], model_name=shallow)


def test_the_stop_strings_and_finish_reasons_that_were_met_in_use():
    rows = read_jsonl(path := shared("faults/rollout_stop_string.jsonl"))
    (example,), _ = examples(GroupDM, path, model_name=SMOL)
    assert [t.ids[t.supervised].tolist() for t in example.sequences] == [row["token_ids"] for row in rows]
    (example,), data = examples(GroupDM, shared("faults/rollout_repetition.jsonl"), model_name=SMOL)
    assert [trained_text(data, tokens) for tokens in example.sequences] == ["Hello you", "Go away now"]


def verl(prompt, ids):
    left, right = 1 + len(ids), 9 - len(ids)
    row = {"prompts": [2] * left + prompt, "responses": ids + [0] * right}
    row |= {"input_ids": row["prompts"] + row["responses"], "response_mask": [1] * len(ids) + [0] * right}
    row["attention_mask"] = [0] * left + [1] * len(prompt) + row["response_mask"]
    return row | {"rollout_log_probs": logprobs_of(ids) + [1.0] * right, "reward_score": len(ids)}


@pytest.mark.parametrize(
    "names",
    [
        {},
        {"prompts": None},
        {"prompts": None, "responses": None},
        {"input_ids": None, "response_mask": None, "rollout_log_probs": "old_log_probs"},
        {"prompts": "prompt_ids", "responses": "response_ids"},
    ],
)
@pytest.mark.parametrize("is_batch", [False, True])
def test_a_padded_batch_loses_its_padding(shallow, letters, prompt, names, is_batch, log):
    drawn = [[*letters("the"), 2], letters("other")]
    rows = [{names.get(k, k): v for k, v in verl(prompt, ids).items() if names.get(k, k)} for ids in drawn]
    rows = [{name: [row[name] for row in rows] for name in rows[0]}] if is_batch else rows
    (example,), _ = examples(GroupDM, rows, model_name=shallow)
    check_drawn(example, prompt, drawn)
    assert example.values["score"].tolist() == [4, 5] and "not read" not in log.text


def test_padding_needs_no_mask_and_a_wrong_mask_is_refused(shallow, letters, prompt):
    rows = [verl(prompt, letters(text)) | {"reward": -len(text)} for text in ("the", "one!")]
    bare = [{"prompts": [2, 2, *prompt], "responses": letters(text), "reward": len(text)} for text in TEXTS]
    (example,), _ = examples(GroupDM, bare, model_name=shallow)
    assert example.sequences[0].ids.tolist() == prompt + letters("the")
    assert examples(GroupDM, rows, model_name=shallow)[0][0].values["score"].tolist() == [-3, -4]
    with pytest.raises(PacklightError, match=r"line 1.*attention_mask.*has 2 entries"):
        examples(GroupDM, write_jsonl("a.jsonl", [rows[0] | {"attention_mask": [1, 1]}]), model_name=shallow)


def test_a_value_that_is_no_log_prob_is_left_for_the_run_to_compute(shallow, letters):
    given = [[-9999, None, -0.5, float("-inf"), -3.5e38, "-inf", -100, -30], None]
    row = {"prompt": "Hi", "completion_ids": [letters("abcdefgh"), letters("a")], "completion_logprobs": given}
    (example,), _ = examples(GroupDM, write_jsonl("a.jsonl", [row | {"rewards": [0, 1]}]), model_name=shallow)
    assert np.nan_to_num(example.values["sampled_logprobs"], nan=1).tolist() == [1, 1, -0.5, 1, 1, 1, 1, -30, 1]


def replies(data_class, name, reasons, model_name, **options):
    fields = ("question", "answer") if data_class is GSM8KDM else ("prompt", "completion")
    rows = [
        {fields[0]: "Hi", fields[1]: f"So {at}", name: reason, "reward": at, "label": True}
        for at, reason in enumerate(reasons)
    ]
    found, data = examples(data_class, write_jsonl("a.jsonl", rows), model_name=model_name, **options)
    return [trained_text(data, t).endswith("<|im_end|>") for example in found for t in example.sequences]


@pytest.mark.parametrize("data_class", [GroupDM, FeedbackDM, SupervisedDM, GSM8KDM])
def test_the_usual_finish_reasons_are_known(shallow, data_class):
    ended = [
        "eos_token",
        "COMPLETE",
        "toolUse",
        "tool_calls",
        "word",
        "FinishReason.STOP",
        "</a>",
        "Q:",
        "[E]",
        7,
        None,
    ]
    cut = ["repetition", "Error", "limit", "RECITATION", "guardrail_intervened", "ERROR_TOXIC", "pause_turn", "abort"]
    assert replies(data_class, "stop_reason", ended + cut, shallow) == [True] * len(ended) + [False] * len(cut)


@pytest.mark.parametrize(
    "data_class, name, reason",
    [
        (GroupDM, "finish_reason", {"type": "gave_up"}),
        (FeedbackDM, "done_reason", 2),
        (SupervisedDM, "stop_reason", "The customer hung up, twice!"),
        (GSM8KDM, "finishReason", "GAVE_UP"),
    ],
)
def test_an_unknown_reason_is_refused_with_remedies_that_work(shallow, data_class, name, reason):
    with pytest.raises(PacklightError, match=r"a\.jsonl.*line 2.*not a known finish reason") as error:
        replies(data_class, name, ["stop", reason], shallow)
    remedies = dict(re.findall(r"--data\.(\w+) '(.*?)'", str(error.value)))
    for option, expected in (("relabel", [True, False]), ("columns", [True, True])):
        rule = {option: yaml.safe_load(remedies[option])}
        assert replies(data_class, name, ["stop", reason], shallow, **rule) == expected


def test_ids_give_way_to_a_text_whose_end_was_removed_and_stay_for_a_call(tiny, tokenizer):
    def row(drawn, reward, **fields):
        return {"prompt": "Q", "completion_ids": tokenizer(drawn)["input_ids"], "reward": reward, **fields}

    calls = [{"function": {"name": "stock", "arguments": {"item": "pins"}}}]
    rows = [
        row("yes and some junk", 0, completion="yes", finish_reason="stop"),
        row("stock(item=pins)", 1, completion=[{"role": "assistant", "content": "", "tool_calls": calls}]),
    ]
    (group,), data = examples(GroupDM, rows, model_name=tiny)
    assert [trained_text(data, tokens) for tokens in group.sequences] == ["yes<|im_end|>", "stock(item=pins)"]
