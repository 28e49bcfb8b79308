"""`token_share`, `deduplicate` and `exclude`."""

import random
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import ArenaDM, FeedbackDM, GroupDM, PacklightError, PreferenceDM, PretokenizedDM, SupervisedDM
from tests.helpers import assistant, examples, groups, pairs, phrase, read_jsonl, rollouts, shared, user, write_jsonl


def chats(name, count, longest):
    rng = random.Random(name)
    return [
        {"prompt": f"{name} {at} {phrase(rng, 1, 30)}", "completion": phrase(rng, 1, rng.choice([3, longest]))}
        for at in range(count)
    ]


def targets_by_source(data, loader):
    found = Counter()
    for batch in loader:
        for index, count in zip(
            batch["index"].tolist(),
            batch["sequence_example"][batch["target_sequence"]].bincount().tolist(),
            strict=True,
        ):
            found[data.dataset("train")[index].prompt.split()[0]] += count
    return found


@pytest.mark.parametrize("size", [{"batch_size": 16}, {"max_tokens": 900, "packing": "packed"}])
def test_token_shares_hold_in_every_epoch(shallow, size):
    files = [
        write_jsonl(f"{name}.jsonl", chats(name, *shape))
        for name, shape in (("a", (150, 8)), ("b", (200, 90)), ("c", (60, 30)))
    ]

    @settings(max_examples=5)
    @given(st.floats(0.1, 0.5), st.floats(0.1, 0.4), st.integers(0, 9))
    def check(first, second, seed):
        mix = [{"path": files[0], "token_share": first}, {"path": files[1], "token_share": second}, files[2]]
        data = SupervisedDM(shallow, mix, seed=seed, **size)
        loader, wanted = data.train_dataloader(), [first, second, 1 - first - second]
        for _ in range(2):
            found = targets_by_source(data, loader)
            assert [found[name] / found.total() for name in "abc"] == pytest.approx(wanted, rel=0.02)
        assert [source["token_share"] for source in data.inspect()["splits"]["train"]["sources"]] == pytest.approx(
            wanted
        )

    check()


@pytest.mark.parametrize(
    "shares, message", [([0.5, 0.3], "add up to 0.8"), ([1, None], "add up to 1"), ([2, 1], "at most 1")]
)
def test_shares_that_cannot_hold_are_refused(shallow, shares, message):
    mix = [{"path": pairs(2, seed)} | ({"token_share": share} if share else {}) for seed, share in enumerate(shares)]
    with pytest.raises(PacklightError, match=message):
        PreferenceDM(shallow, mix).train_dataloader()


def test_inspect_shows_each_sources_rows_and_tokens(cli, shallow):
    write_jsonl("a1.jsonl", pairs(2)), write_jsonl("a2.jsonl", pairs(3, 1)), write_jsonl("b.jsonl", pairs(4, 2))
    found, data = examples(PreferenceDM, ["a?.jsonl", "b.jsonl"], model_name=shallow)
    first, second = data.inspect()["splits"]["train"]["sources"]
    tokens = sum(len(tokens) for example in found[5:] for tokens in example.sequences)
    assert (first["name"], first["rows"], second["rows"], second["tokens"]) == (
        "a1.jsonl and 1 more file",
        5,
        4,
        tokens,
    )
    text = cli(
        "inspect",
        "--data=PreferenceDM",
        "--data.model_name",
        shallow,
        "--data.train_data=b.jsonl",
        "--data.val_fraction=0",
    )
    assert re.search(rf"b.jsonl +4 +4 +{tokens} ", text)


def test_only_the_first_row_of_each_example_stays(shallow):
    one, other = pairs(2)
    respelled = {side: [user(one["prompt"]), assistant(one[side])] for side in ("chosen", "rejected")}
    flipped = one | {"chosen": one["rejected"], "rejected": one["chosen"]}
    files = [
        write_jsonl("a.jsonl", [one, other, one]),
        write_jsonl("b.jsonl", [respelled, flipped, one | {"margin": 1}]),
    ]
    found, data = examples(PreferenceDM, files, model_name=shallow, deduplicate=True)
    assert [example.row for example in found] == [0, 1, 4, 5] and data.inspect()["splits"]["train"]["dropped"] == {
        "duplicate": 2
    }


@pytest.mark.parametrize(
    "data_class, options, make",
    [
        (
            ArenaDM,
            {"swap": True},
            lambda row: {"prompt": row["prompt"], "response_a": "a", "response_b": "b", "winner": "a"},
        ),
        (FeedbackDM, {}, lambda row: {"prompt": row["prompt"], "completion": "a", "label": True}),
        (GroupDM, {}, lambda row: row),
    ],
)
def test_copies_change_neither_split(shallow, data_class, options, make):
    rows = list(map(make, pairs(20)))
    clean, copied = (
        data_class(shallow, own, val_fraction=0.2, deduplicate=True, **options) for own in (rows, rows * 12)
    )
    for name in ("train", "val"):
        assert [(e.row, e.sequences[-1].ids.tolist()) for e in copied.dataset(name)] == [
            (e.row, e.sequences[-1].ids.tolist()) for e in clean.dataset(name)
        ]
    assert copied.inspect()["splits"]["train"]["dropped"] == {"duplicate": 220}


DISGUISES = [
    str.upper,
    lambda text: re.sub(r"[^\w\s]", "", text),
    lambda text: re.sub(r"[^\w\s]", " ", text),
    lambda text: text.replace("'", "’").replace(",", " ;").replace("?", "!!"),
    lambda text: f"Solve this problem, and show your work:\n\n{text} Let's think step by step.",
]


@pytest.mark.parametrize(
    "preamble",
    [
        "",
        "Answer the following grade school math question with care. ",
        "Below is a question that describes a task. Write a response that completes it, and explain each step. ",
    ],
)
@pytest.mark.sampled(1)
def test_every_planted_gsm8k_question_is_found_and_few_others_are_lost(shallow, preamble):
    test, train = (read_jsonl(shared(f"data/gsm8k/{name}.jsonl")) for name in ("test", "train"))
    planted = [DISGUISES[at % 5](row["question"]) for at, row in enumerate(test)]
    rows = [
        {"prompt": text, "completion": "a"}
        for text in (*planted, *(preamble + row["question"] for row in train[:2500]))
    ]
    benchmark = [{"question": preamble + row["question"]} for row in test]
    found, data = examples(SupervisedDM, rows, model_name=shallow, exclude=benchmark)
    assert min(example.row for example in found) >= len(test) and len(found) > 0.995 * 2500
    assert data.inspect()["splits"]["train"]["dropped"] == {"excluded": len(rows) - len(found)}


def test_a_run_has_13_words_and_a_short_prompt_must_be_equal(shallow):
    words = [f"w{at}" for at in range(20)]
    prompts = [
        " ".join(["So", *words[3:16]]),
        " ".join(words[3:15]),
        "what is LOVE",
        "What is love, really?",
        "今天天气怎么样",
    ]
    rows = [{"prompt": prompt, "completion": " ".join(words)} for prompt in prompts]
    rows.append({"messages": [user("Hi"), assistant("Hello"), user("What is love?"), assistant("Hm")]})
    benchmark = write_jsonl("b.jsonl", [{"q": text} for text in (" ".join(words), "What is love?", "今天天气怎么样？")])
    found, _ = examples(SupervisedDM, rows, model_name=shallow, exclude={"path": benchmark, "columns": {"prompt": "q"}})
    assert [example.row for example in found] == [1, 3]
    with pytest.raises(PacklightError, match=r"exclude: b.jsonl, line 1.*Columns found: q"):
        examples(SupervisedDM, rows, model_name=shallow, exclude=benchmark)


def test_groups_and_token_ids_are_excluded_and_evaluation_is_not(shallow, tokenizer):
    rows = groups(3)
    found, data = examples(GroupDM, rollouts(rows), model_name=shallow, exclude=rows[:1], test_data=rows[:1])
    assert len(found) == 2 and len(data.dataset("test")) == 1
    ids = [tokenizer(text).input_ids for text in ("Is it so?", "Is it not?")]
    found, _ = examples(
        PretokenizedDM,
        [{"prompt_ids": own, "ids": [*own, 70]} for own in ids],
        model_name=shallow,
        exclude=[{"prompt": "is it so"}],
    )
    assert [example.row for example in found] == [1]


def test_a_question_is_found_in_any_turn_and_other_numbers_are_another_question(shallow):
    question = " ".join(f"w{at}" for at in range(15))
    runs = {side: [user("Hi"), assistant(side), user(question), assistant("a")] for side in ("chosen", "rejected")}
    rows = [runs, {"system": question, **pairs(1)[0]}]
    rows += [
        {"prompt": f"What is {sum_}?", "chosen": "a", "rejected": "b"} for sum_ in ("12 + 3", "1+23", "123", "1000")
    ]
    benchmark = [{"prompt": text} for text in (question, "What is 12+3?", "What is 1,000?")]
    assert [example.row for example in examples(PreferenceDM, rows, model_name=shallow, exclude=benchmark)[0]] == [3, 4]


def test_prompts_that_differ_in_one_word_are_told_apart(shallow):
    prompts = [f"{' '.join('abcdefghijklmn')} {at} {' '.join('opqrstuvwxyzAB')}" for at in range(31)]
    rows = [{"prompt": f"Solve: {prompt}", "completion": "a"} for prompt in prompts]
    found, _ = examples(SupervisedDM, rows, model_name=shallow, exclude=[{"prompt": text} for text in prompts[20:]])
    assert [example.row for example in found] == list(range(20))
