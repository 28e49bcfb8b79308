"""What is particular to each task's rows."""

import csv
import json

import numpy as np
import pytest

import datamodules as d
from datamodules.gsm8k import exact_match
from tests.helpers import (
    SMOL,
    assistant,
    examples,
    pairs,
    plain,
    read_jsonl,
    shared,
    text_of,
    tokenizer_name,
    trained_text,
    user,
)

HISTORY = [user("Hi"), assistant("Hello"), user("Pet?")]
SHAREGPT = [{"from": who, "value": m["content"]} for who, m in zip(("human", "gpt", "human"), HISTORY, strict=True)]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Pet?\n\nAssistant:"


def all_same(found):
    return all(example == plain(found)[0] for example in plain(found))


def refused(data_class, row, message, name, **options):
    with pytest.raises(d.PacklightError, match=message):
        examples(data_class, [row], model_name=name, **options)
    return True


def test_every_shape_of_a_pair_gives_the_same_example(tiny):
    def sides(make, names=("chosen", "rejected")):
        return dict(zip(names, map(make, ("cat", "cat dog")), strict=True))

    rows = [
        sides(lambda reply: [*HISTORY, assistant(reply)]),
        {"prompt": "Pet?", **sides(lambda reply: [*HISTORY, assistant(reply)])},
        {"prompt": HISTORY, **sides(lambda reply: [assistant([{"type": "text", "text": reply}])])},
        {"prompt": HISTORY, **sides(str)},
        sides(lambda reply: f"{TRANSCRIPT} {reply}"),
        {"prompt": TRANSCRIPT, **sides(str)},
        {"conversations": SHAREGPT, **sides(lambda reply: {"from": "gpt", "value": reply})},
        {
            "input": {"messages": HISTORY},
            **sides(lambda r: [assistant(r)], ("preferred_output", "non_preferred_output")),
        },
    ]
    found, data = examples(d.PreferenceDM, rows, model_name=tiny)
    assert len(found) == len(rows) and all_same(found)
    assert [trained_text(data, tokens) for tokens in found[0].sequences] == ["cat<|im_end|>", "cat dog<|im_end|>"]


def test_sides_with_different_prompts_are_a_bad_row(tiny):
    chats = {"chosen": [user("a"), assistant("x")], "rejected": [user("b"), assistant("y")]}
    transcripts = {"chosen": f"{TRANSCRIPT} x", "rejected": f"{TRANSCRIPT.replace('Pet', 'Cat')} y"}
    assert all(refused(d.PreferenceDM, row, "differs.*before the last turn", tiny) for row in (chats, transcripts))


def test_validation_is_held_out_by_prompt(tiny):
    rows = [{**row, "prompt": f"question {index % 20}"} for index, row in enumerate(pairs(100))]
    data = d.PreferenceDM(tiny, rows, val_fraction=0.2)
    train, val = (
        [row for b in loader for row in b["row"].tolist()]
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert sorted(train + val) == list(range(100)) and len(val) == 20
    assert not {row % 20 for row in train} & {row % 20 for row in val}
    assert data.dataset("val").source_row(val[0]).text("chosen") == rows[val[0]]["chosen"]


def test_the_sample_is_never_mixed_with_a_users_data(tiny, log):
    with pytest.raises(d.PacklightError, match="no test data"):
        d.PreferenceDM(tiny, pairs(4)).test_dataloader()
    assert "sample" not in log.text
    assert len(d.PreferenceDM(tiny).dataset("test")) == 16 and "bundled sample" in log.text


def test_supervised_shapes_and_turns(tiny, log):
    rows = [
        {"messages": [user("Do\n\nthis"), assistant("ok")]},
        {"conversations": [{"from": "human", "value": "Do\n\nthis"}, {"from": "gpt", "value": "ok"}, user("bye")]},
        {"prompt": "Do\n\nthis", "completion": "ok"},
        {"prompt": [user("Do\n\nthis")], "completion": [assistant("ok")]},
        {"instruction": "Do", "input": "this", "output": "ok"},
        {"messages": [user("no reply")]},
    ]
    found, _ = examples(d.SupervisedDM, rows, model_name=tiny)
    assert len(found) == 5 and all_same(found) and "1 dropped (nothing_to_train)" in log.text
    chat = [{"messages": [*HISTORY, assistant("Bye")]}]
    for train_on, expected in (("all", "Hello<|im_end|>Bye<|im_end|>"), ("last", "Bye<|im_end|>")):
        (example,), data = examples(d.SupervisedDM, chat, model_name=tiny, train_on=train_on)
        assert trained_text(data, example.sequences[0]) == expected


def test_pretokenized_rows(tiny):
    rows = [{"ids": [5, 6, 7, 8], "prompt_ids": [5, 6]}, {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}]
    found, _ = examples(d.PretokenizedDM, rows, model_name=tiny)
    assert all_same(found) and found[0].sequences[0].supervised.tolist() == [False, False, True, True]
    assert refused(d.PretokenizedDM, {"ids": [5, 2000], "prompt_ids": [5]}, "2000 is not an id", tiny)
    assert refused(d.PretokenizedDM, {"ids": [5, 6], "prompt_ids": [6]}, "not a prefix", tiny)
    assert refused(d.PretokenizedDM, {"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "unshifted", tiny)


def test_gsm8k_test_batches_hold_only_the_questions(tiny):
    rows = [{"question": "One?", "answer": "SECRET #### 1"}, {"question": "And a longer one?", "answer": "#### 2"}]
    data = d.GSM8KDM(tiny, test_data=rows, packing="shared")
    (batch,) = data.test_dataloader()
    assert batch["answers"] == [rows[row]["answer"] for row in batch["row"]] and batch["attention_mask"][:, -1].all()
    assert all(
        text.endswith("?<|im_end|>\n<|im_start|>assistant\n")
        for text in data.tokenizer.batch_decode(batch["input_ids"])
    )


@pytest.mark.parametrize(
    "generation, right",
    [
        ("#### 1000", True),
        ("3 then $1,000.00.", True),
        ("#### 1,000 in 2 days", True),
        ("#### -1000", False),
        ("", False),
    ],
)
def test_the_scorer_compares_final_numbers(generation, right):
    assert exact_match(generation, "2 * 500 = 1000\n#### 1,000") is right


def test_the_scorer_on_the_gold_answers():
    answers = [row["answer"] for row in read_jsonl(shared("data/gsm8k/test.jsonl"))]
    assert sum(exact_match(answer, answer) for answer in answers) == 1319
    changed = [f"{work}#### {int(number.replace(',', '')) + 1}" for work, number in (a.split("#### ") for a in answers)]
    assert not any(map(exact_match, changed, answers))


def test_arena_shapes_and_winner_cells(tiny):
    cells = {"prompt": '["Hi", "More"]', "response_a": r'["a\/b \ud83d\ude00", null]', "response_b": '["x", "y"]'}
    chats = {
        f"conversation_{side}": [user("Hi"), assistant(first), user("More"), assistant(second)]
        for side, first, second in (("a", "a/b 😀", ""), ("b", "x", "y"))
    }
    rows = [
        {**cells, "winner_model_a": "0", "winner_model_b": "TRUE", "winner_tie": ""},
        {**cells, "winner_model_a": False, "winner_model_b": "1.0", "winner_tie": 0},
        {**chats, "winner": "model_b"},
    ]
    found, data = examples(d.ArenaDM, rows, model_name=SMOL, show_length=True)
    assert all_same(found) and found[0].values["label_probabilities"].tolist() == [0, 1, 0]
    assert "Response A (2 words):\na/b 😀\n\nResponse B (1 words):\nx\n\nPrompt:\nMore" in text_of(
        data, found[0].sequences[0]
    )
    assert refused(d.ArenaDM, {**rows[0], "winner_tie": 1}, "one winner", tiny)
    assert refused(d.ArenaDM, {**rows[0], "winner_model_b": ""}, "one winner", tiny)
    assert refused(d.ArenaDM, {**rows[0], "response_b": "['x', 'y']"}, "not valid JSON", tiny)


def test_arena_swap_adds_the_exchanged_row_after_the_split(tiny):
    rows = [{"prompt": f"q{i} {{a}}", "response_a": "[1]", "response_b": "two", "winner": "model_a"} for i in range(10)]
    data = d.ArenaDM(tiny, rows, swap=True, val_fraction=0.2, use_chat_template=True)
    train, val = data.dataset("train"), data.dataset("val")
    assert (len(train), len(val), len(val[0].sequences)) == (16, 2, 2)
    assert train[1].values["label_probabilities"].tolist() == [0, 1, 0]
    text = text_of(data, train[1].sequences[0])
    assert "{a}\n\nResponse A:\ntwo\n\nResponse B:\n[1]" in text and text.endswith("<|im_start|>assistant\n")


@pytest.mark.parametrize("turns", [1, 40])
def test_arena_truncation_keeps_both_responses_and_the_frame(turns):
    texts = {"prompt": "ask " * 50, "response_a": "long " * 500, "response_b": "short " * 5}
    row = {name: [text] * turns for name, text in texts.items()} | {"winner": "tie (bothbad)"}
    (example,), data = examples(d.ArenaDM, [row], model_name=SMOL, max_length=64)
    text = text_of(data, example.sequences[0])
    assert len(example.sequences[0]) == 64 and example.values["token_length"][0] > 555 * turns
    assert "ask" in text and "long" in text and text.count("short") == 5 and text.endswith("A, B or tie?")


@pytest.mark.parametrize("name", ["smol", "bert"])
def test_every_real_arena_row_survives_128_tokens(name):
    path = shared("data/arena/pandalm.csv")
    marks = {"instruction": "", "prompt_template": "¶{}", "a_template": "¶{}", "b_template": "¶{}", "closing": "¶end"}
    found, data = examples(d.ArenaDM, path, model_name=tokenizer_name(name), max_length=128, **marks)
    with open(path, newline="") as file:
        for example, row in zip(found, csv.DictReader(file), strict=True):
            _, *parts, closing = text_of(data, example.sequences[0]).split("¶")
            given = [json.loads(row[field])[0] or "" for field in ("prompt", "response_a", "response_b")]
            assert len(example.sequences[0]) <= 128 and closing.strip().startswith("end")
            assert [bool(part.strip()) for part in parts] == [bool(text.strip()) for text in given]


def test_process_reward_shapes_and_labels(tiny):
    text = "Q\none ки\ntwo ки"
    completions = [[{"text": "one", "rating": 0}], [{"text": "other", "rating": 1}, {"text": "two", "rating": -1}]]
    steps = [{"completions": completions[0], "chosen_completion": 0}, {"completions": completions[1]}]
    rows = [
        {"input": text, "value": ["+", "-"]},
        {"input": text, "label": "Q\none +\ntwo -"},
        {"question": "Q", "process": text[2:], "labels": [1, 0]},
        {"prompt": "Q", "completions": ["one", "two"], "labels": [True, False]},
        {"question": {"problem": "Q"}, "label": {"steps": steps}},
    ]
    found, _ = examples(d.ProcessRewardDM, rows, model_name=tiny)
    assert len(found) == 5 and all_same(found) and found[0].values["step_labels"].tolist() == [1, 0]
    (soft,), _ = examples(d.ProcessRewardDM, [{"input": text, "labels": [1, 0.25]}], model_name=tiny)
    assert soft.values["step_labels"].tolist() == [1, 0.25]
    assert refused(d.ProcessRewardDM, {"input": text + " three ки", "labels": [1]}, "1 labels for 3 steps", tiny)
    assert refused(d.ProcessRewardDM, {"input": text, "labels": [1, 2]}, "2 is no label", tiny)

    critic, data = examples(d.CriticDM, rows[-1:], model_name=tiny)
    assert [e.values["rating"][0] for e in critic] == [0, 1, -1]
    assert text_of(data, critic[2].sequences[0]) == "<|im_start|>Q\none\ntwo<|im_end|>"


@pytest.mark.parametrize("limit, expected", [(12, " a b c d\none @\ntwo @"), (9, " a b c d\none @"), (4, " d\none @")])
def test_process_reward_truncation_drops_whole_last_steps(limit, expected):
    rows = [{"prompt": " a b c d", "completions": ["one", "two", "three"], "labels": [1, 0, 1]}]
    (example,), data = examples(d.ProcessRewardDM, rows, model_name=SMOL, placeholder_token="@", max_length=limit)
    assert text_of(data, example.sequences[0]) == expected
    assert example.values["step_labels"].tolist() == [1, 0][: expected.count("@")]


@pytest.mark.parametrize("name", ["smol", "phi-3-mini", "qwen2.5"])
@pytest.mark.parametrize("file", ["prm800k_placeholders.json", "prm800k_steps.jsonl"])
@pytest.mark.sampled(1)
def test_real_steps_have_one_position_for_each_label(name, file):
    labels = [row["labels"] for row in read_jsonl(shared("data/process_reward/prm800k_steps.jsonl"))]
    path = shared(f"data/process_reward/{file}")
    found, data = examples(d.ProcessRewardDM, path, model_name=tokenizer_name(name), max_length=4096)
    assert len(found) == 310 and len(set(data.reward_token_ids)) == 2
    for example, own in zip(found, labels, strict=True):
        (tokens,) = example.sequences
        ends = np.flatnonzero(tokens.supervised) + 1
        assert len(ends) == len(own) and example.values["step_labels"].tolist() == own
        assert all(data.tokenizer.decode(tokens.ids[end - 4 : end]).endswith("ки") for end in ends)


@pytest.mark.parametrize("continuation, kept", [(" x y", " x y<|im_end|>"), (" x y z", " x y")])
def test_the_critics_two_budgets(continuation, kept):
    rows = [{"prompt": "a b c d e", "continuation": continuation, "rating": -1}]
    _, data = examples(d.CriticDM, rows, model_name=SMOL, prompt_max_len=3, continuation_max_len=2)
    (batch,) = data.train_dataloader()
    assert data.tokenizer.decode(batch["input_ids"][0]) == "<|im_start|> c d e" + kept
    assert data.tokenizer.decode(batch["input_ids"][batch["continuation_mask"]]) == kept
    assert batch["rating"].tolist() == [-1]


def test_text_that_looks_like_structure_and_structure_that_is_stored_as_text(tiny):
    alpaca = {"instruction": "Describe", "input": "[Image of a cat]"}
    chat = json.dumps([user("Describe\n\n[Image of a cat]")])
    rows = [{**prompt, "chosen": '{"role": "chef"}', "rejected": "b"} for prompt in (alpaca, {"prompt": chat})]
    found, data = examples(d.PreferenceDM, rows, model_name=tiny)
    assert all_same(found) and trained_text(data, found[0].sequences[0]) == '{"role": "chef"}<|im_end|>'
    assert len(examples(d.SupervisedDM, [{**alpaca, "output": "x"}], model_name=tiny)[0]) == 1


def test_a_mapped_column_wins_and_must_exist(tiny):
    row = {"messages": [user("no"), assistant("no")], "q": "ask", "a": "yes"}
    (example,), data = examples(d.SupervisedDM, [row], model_name=tiny, columns={"prompt": "q", "completion": "a"})
    assert trained_text(data, example.sequences[0]) == "yes<|im_end|>"
    assert refused(d.PreferenceDM, pairs(1)[0], "its column 'scroe' is missing", tiny, columns={"margin": "scroe"})


def test_pretokenized_padding_is_removed(tiny):
    padded = {
        "input_ids": [0, 0, 5, 6, 7],
        "attention_mask": [0, False, 1, 1, True],
        "labels": [-100, -100, -100, 6, 7],
    }
    assert all_same(examples(d.PretokenizedDM, [padded, {"ids": [5, 6, 7], "prompt_ids": [5]}], model_name=tiny)[0])


def test_list_like_responses_to_a_plain_prompt_stay_text_and_are_counted(tiny, log):
    row = {"prompt": "Two fruits, as JSON", "response_a": '["fig", "plum"]', "response_b": '["kiwi"]', "winner": "a"}
    (example,), data = examples(d.ArenaDM, [row], model_name=tiny)
    assert row["response_a"] in text_of(data, example.sequences[0])
    assert "1 with list_like_cells_kept_as_text" in log.text
    row = {"prompt": '["fig", "plum"]', "response_a": "fruit", "response_b": "trees", "winner": "a"}
    (example,), data = examples(d.ArenaDM, [row], model_name=tiny)
    assert row["prompt"] in text_of(data, example.sequences[0])


def test_a_transcript_is_split_the_same_way_with_a_prompt_and_is_a_reply_beside_another(tiny):
    head = "\n\nHuman: hi\n\nAssistant:"
    whole = {"chosen": f"{head} yo", "rejected": f"{head} no"}
    apart = {"prompt": head, "chosen": " yo", "rejected": " no"}
    rows = [whole, {"prompt": "hi", **whole}, {"prompt": head, **whole}, apart]
    assert all_same(examples(d.PreferenceDM, rows, model_name=tiny)[0])
    (example,), data = examples(d.PreferenceDM, [{"prompt": "Write a dialogue", **whole}], model_name=tiny)
    assert "Write a dialogue" in text_of(data, example.sequences[0])
    assert "Human: hi" in trained_text(data, example.sequences[0])


def test_a_cached_sequence_says_how_much_of_it_was_cut(tiny):
    rows = [{"prompt": "word " * 60, "chosen": "a", "rejected": "b c"}]
    (whole,), (cut,) = (examples(d.PreferenceDM, rows, model_name=tiny, max_length=limit)[0] for limit in (999, 90))
    assert [len(t) + t.cut for t in cut.sequences] == [len(t) for t in whole.sequences] and cut.sequences[0].cut
