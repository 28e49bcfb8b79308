from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import DropRow, PacklightError, PreferenceDM, SupervisedDM
from datamodules.arena import share_room
from tests.helpers import SMOL, TEMPLATES, assistant, examples, text_of, trained_text, user


@cache
def encoder_for(template):
    source = {"own": None, "none": "none"}.get(template, str(TEMPLATES / f"{template}.jinja"))
    data = SupervisedDM(SMOL, chat_template=source)
    return data.tokenization.encoder, data


def words(word, count):
    return " ".join([word] * count)


@pytest.mark.parametrize("prompt, reply, limit, kept", [(20, 2, 16, 14), (8, 3, 10, 7)])
def test_the_prompt_is_cut_by_no_more_than_the_limit_needs(prompt, reply, limit, kept):
    row = {
        "prompt": "first" + " cat" * (prompt - 1),
        "chosen": " yes" * (reply - 1),
        "rejected": " no"[: 3 * (reply > 2)],
    }
    (example,), data = examples(PreferenceDM, [row], model_name=SMOL, chat_template="none", max_length=limit)
    assert [text_of(data, t) for t in example.sequences] == [
        " cat" * kept + row[k] + "<|im_end|>" for k in ("chosen", "rejected")
    ]
    assert len(example.sequences[0]) == limit and example.sequences[0].supervised.sum() == reply


def test_the_oldest_turns_go_first_and_the_frame_stays():
    history = [user("old " * 30), assistant("older " * 30), user("middle " * 30 + "end"), assistant("ok"), user("last")]
    row = {"prompt": [{"role": "system", "content": "Be brief."}, *history], "chosen": "yes", "rejected": "no way"}
    (example,), data = examples(PreferenceDM, [row], model_name=SMOL, max_length=39)
    expected = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n middle middle middle middle end<|im_end|>\n"
        "<|im_start|>assistant\nok<|im_end|>\n<|im_start|>user\nlast<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [text_of(data, t) for t in example.sequences] == [expected + r + "<|im_end|>\n" for r in ("yes", "no way")]


def test_a_cut_reply_has_no_end_of_turn_and_keeps_some_of_its_prompt():
    (example,), data = examples(
        SupervisedDM, [{"prompt": "ask " * 99, "completion": "say " * 99}], model_name=SMOL, max_length=70
    )
    assert set(trained_text(data, example.sequences[0]).split()) == {"say"}
    assert text_of(data, example.sequences[0]).count("ask") >= 9


def test_overlong_rows_are_counted_dropped_or_refused(tiny, log):
    rows = [{"prompt": "q", "completion": "a"}, {"prompt": "q", "completion": "a " * 200}]
    assert len(examples(SupervisedDM, rows, model_name=tiny, max_length=99)[0]) == 2 and "1 truncated" in log.text
    assert len(examples(SupervisedDM, rows, model_name=tiny, max_length=99, overlong="drop")[0]) == 1
    assert "1 dropped (overlong)" in log.text
    with pytest.raises(PacklightError, match=r"row 1: .*max_length"):
        examples(SupervisedDM, rows, model_name=tiny, max_length=99, overlong="error")


EXCHANGES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=6)
TEMPLATE = st.sampled_from(["own", "none", "qwen3"])


@given(EXCHANGES, st.integers(0, 60), st.integers(12, 200), TEMPLATE)
def test_a_pair_keeps_the_limit_one_prompt_and_its_targets(exchanges, other, limit, template):
    text, data = encoder_for(template)
    *history, reply = [turn for u, a in exchanges for turn in (user(words("ask", u)), assistant(words("old", a)))]
    replies = [reply["content"].replace("old", "yes"), words("no", other)]
    text.max_length = 10_000
    whole = text.replies(history, replies)
    text.max_length = limit
    fitted = text.replies(history, replies)
    starts = [tokens.supervised.argmax() for tokens in fitted]
    headers = 12 * (len(exchanges) > 1)  # An exchange goes whole if there is no room for more than its headers.
    assert 0 <= min(limit, max(map(len, whole))) - max(map(len, fitted)) <= headers
    assert np.array_equal(*(tokens.ids[: min(starts)] for tokens in fitted))
    for tokens, before, start in zip(fitted, whole, starts, strict=True):
        targets = tokens.ids[tokens.supervised].tolist()
        assert targets and targets == before.ids[before.supervised][: len(targets)].tolist()
        assert tokens.ids[0] == before.ids[0] and tokens.cut == len(before) - len(tokens)
        assert data.tokenizer.decode(tokens.ids[:start]).lower().rstrip(":\n").endswith("assistant")


@given(EXCHANGES, st.integers(2, 200), TEMPLATE)
def test_a_conversation_keeps_the_limit_and_trains_no_user_token(exchanges, limit, template):
    text, data = encoder_for(template)
    text.max_length = limit
    chat = [turn for u, a in exchanges for turn in (user(words("ask", u)), assistant(words("say", a)))]
    try:
        sequences = text.conversation(chat)
    except DropRow:
        assert limit < 12
        return
    for tokens in sequences:
        assert len(tokens) <= limit and tokens.supervised.any() and not tokens.supervised[0]
        *earlier, _ = trained = trained_text(data, tokens).split("<|im_end|>")
        assert "ask" not in "".join(trained) and "user" not in "".join(trained).lower()
        assert {reply.count("say") for reply in earlier} <= {a for _, a in exchanges}
    assert len(text.prompt(chat[:-1])) <= limit


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.integers(9, 200))
def test_a_shared_budget_is_used_up_and_starves_no_part(lengths, budget):
    kept = share_room(lengths, budget)
    assert sum(kept) == min(budget, sum(lengths))
    assert all(min(length, budget // len(lengths)) <= own <= length for own, length in zip(kept, lengths, strict=True))


@pytest.mark.parametrize("limit", range(30, 70, 3))
def test_an_old_reply_with_reasoning_gives_way_to_the_last_question(limit):
    text, data = encoder_for("qwen3")
    text.max_length = limit
    history = [user("first"), assistant("<think>x</think>\n\n" + words("old", 500)), user("the last question")]
    kept = text_of(data, text.replies(history, ["yes"])[0])
    assert kept.startswith("<|im_start|>user\n") and "user\nthe last question<|im_end|>" in kept
    assert kept.count("<|im_start|>") == kept.count("<|im_end|>") and "assistant\n<|im_end|>" not in kept


def test_overlong_error_also_stops_at_a_pair_that_truncation_would_make_identical(tiny):
    rows = [{"prompt": "q", "chosen": "x " * 500 + "a", "rejected": "x " * 500 + "b"}]
    with pytest.raises(PacklightError, match="longer than the limit"):
        examples(PreferenceDM, rows, model_name=tiny, max_length=99, overlong="error")
