"""Everything that a row says reaches the tokens on any template, and long conversations lose no reply."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from datamodules import GroupDM, PacklightError, PreferenceDM, SupervisedDM
from datamodules.text.reply_masks import Template
from tasks import SFT
from tests.data.test_templates import ORIGINALS, conversation
from tests.helpers import (
    SMOL,
    TEMPLATES,
    assistant,
    examples,
    fit,
    read_jsonl,
    save_tiny,
    shared,
    text_of,
    trained_text,
    user,
)

EXCHANGE = st.fixed_dictionaries(
    {
        "calls": st.integers(0, 2),
        **dict.fromkeys(("system", "text", "reasoning", "name", "unknown", "context"), st.booleans()),
    }
)
ROW = st.tuples(
    st.lists(EXCHANGE, min_size=1, max_size=2), st.sets(st.sampled_from(["system", "context", "history", "source"]))
)
REPORTS = {
    "reasoning": ("reasoning_left_out_by_template", "earlier_reasoning_left_out_by_template"),
    "name": ("name_left_out_by_template",),
    "tool": ("part_of_a_tool_left_out_by_template",),
    "unknown": ("messages.mood",),
    "source": ("source",),
}
"""The kinds of word that may be missing, and the notes or unread columns that then have to report it."""


def planted(exchanges, columns):
    """A row with a word of its own in every place, and those words."""
    words = []

    def word(kind):
        words.append(f"{kind}{len(words)}z")
        return words[-1]

    def function():
        properties = {word("tool"): {"type": "string", "description": word("tool")}}
        return {
            "name": word("called"),
            "description": word("tool"),
            "parameters": {"type": "object", "properties": properties},
        }

    messages, tools = [], []
    for at, own in enumerate(exchanges):
        messages += [{"role": "system", "content": word("system")}] if own["system"] else []
        messages.append({**user(word("user")), **({"name": word("name")} if own["name"] else {})})
        if own["calls"]:
            tools += [function() for _ in range(own["calls"])]
            calls = [
                {
                    "id": f"call0000{n}",
                    "function": {
                        "name": tool["name"],
                        "arguments": {word("key"): word("argument"), "more": [word("argument")]},
                    },
                }
                for n, tool in enumerate(tools[-own["calls"] :])
            ]
            messages.append(assistant(word("text") if own["text"] else "", tool_calls=calls))
            messages += [{"role": "tool", "tool_call_id": call["id"], "content": word("result")} for call in calls]
        more = {"reasoning_content": word("reasoning")} if own["reasoning"] else {}
        more |= {"mood": word("unknown")} if own["unknown"] else {}
        messages.append(
            assistant(word("reply"), **more, **{"weight": 0} if own["context"] and at < len(exchanges) - 1 else {})
        )
    row = {name: [[word("user"), word("reply")]] if name == "history" else word(name) for name in sorted(columns)}
    return {**row, "messages": messages, "tools": tools}, words


@cache
def planted_rows():
    rows = []

    @settings(max_examples=14)
    @given(ROW)
    def collect(shape):
        rows.append(planted(*shape))

    collect()
    everything = dict.fromkeys(("system", "text", "reasoning", "name", "unknown", "context"), True) | {"calls": 2}
    return [*rows, planted([everything] * 2, {"system", "context", "history", "source"})]


@pytest.mark.parametrize("template", ORIGINALS)
@pytest.mark.sampled(36)
def test_each_planted_word_reaches_the_tokens_or_is_reported(tiny, template):
    rows = [row for row, _ in planted_rows()]
    options = {"chat_template": str(TEMPLATES / f"{template}.jinja"), "max_length": 20_000, "reasoning": "template"}
    found, data = examples(SupervisedDM, rows, model_name=tiny, **options)
    split = data.prepared_splits["train"]
    for example, (_, words) in zip(found, planted_rows(), strict=True):
        text, remark = (
            "".join(text_of(data, tokens) for tokens in example.sequences),
            split.row_report.remark(example.row),
        )
        for word in (word for word in words if word not in text):
            assert {*remark.notes, *remark.unread} & {*REPORTS.get(re.sub(r"\d+z", "", word), ())}, (word, text)


def test_a_template_that_drops_a_turn_makes_a_bad_row(tiny):
    source = "{% for m in messages %}{{ '<' + m.role + '>' + m.content[:20] + '<end>' }}{% endfor %}"
    source += "{{ '<assistant>' if add_generation_prompt }}"
    for data_class, row in ((SupervisedDM, {"completion": "a"}), (PreferenceDM, {"chosen": "a", "rejected": "b"})):
        with pytest.raises(PacklightError, match="template leaves out the text 'long long"):
            examples(data_class, [{"prompt": "long " * 9 + "tail", **row}], model_name=tiny, chat_template=source)


def test_what_a_template_would_drop_is_rewritten_and_counted(tiny, log):
    later = [user("a"), assistant("b"), {"role": "system", "content": "In Dutch."}, user("c"), assistant("d")]
    (*_, tokens), data = conversation(tiny, later, "gptoss")
    assert "user<|message|>In Dutch.\n\nc" in text_of(data, tokens) and "later_system_turn_written_as_text" in log.text
    call = {"function": {"name": "tide", "arguments": {"port": "Leith"}}}
    (tokens,), data = conversation(tiny, [user("a"), assistant("", tool_calls=[call])], "llama3_1")
    assert "Leith" in trained_text(data, tokens) and "tools_written_as_text" not in log.text
    (tokens,), data = conversation(tiny, [user("a"), assistant("I look.", tool_calls=[call])], "llama3_1")
    assert "I look." in trained_text(data, tokens) and "1 with tools_written_as_text" in log.text


def test_a_rows_template_kwargs_and_the_options_tools_are_used_as_transformers_uses_them(tiny, tokenizer):
    chat, source = [user("q"), assistant("a")], (TEMPLATES / "gptoss.jinja").read_text()
    rows = [{"messages": chat, "chat_template_kwargs": {"reasoning_effort": "high"}}, {"messages": chat}]
    found, data = examples(SupervisedDM, rows, model_name=tiny, chat_template=source)
    assert [re.findall(r"Reasoning: (\w+)", text_of(data, e.sequences[0])) for e in found] == [["high"], ["medium"]]

    tools, source = [{"type": "function", "function": {"name": "tide"}}], (TEMPLATES / "qwen2_5.jinja").read_text()
    (example,), data = examples(
        SupervisedDM, rows[1:], model_name=tiny, chat_template=source, chat_template_kwargs={"tools": tools}
    )
    assert (
        example.sequences[0].ids.tolist()
        == tokenizer.apply_chat_template(chat, tools, chat_template=source)["input_ids"]
    )


def test_a_tokenizers_template_for_tools_is_used_and_exported(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.chat_template = {
        "default": tokenizer.chat_template,
        "tool_use": (TEMPLATES / "qwen2_5.jinja").read_text(),
    }
    chat, tools = [user("q"), assistant("a")], [{"type": "function", "function": {"name": "tide"}}]
    rows = [{"messages": chat, "tools": tools}, {"messages": chat, "tools": None}]
    found, data = examples(SupervisedDM, rows, model_name=save_tiny("model", tokenizer))
    fit(module := SFT(), data)
    module.export("out")
    for own in (tokenizer, AutoTokenizer.from_pretrained("out")):
        assert [e.sequences[0].ids.tolist() for e in found] == [
            own.apply_chat_template(chat, r["tools"])["input_ids"] for r in rows
        ]


def long_chat(exchanges, words=0):
    turns = [(user(f"ask{at} " + "red " * (at * 7 % (words + 1))), assistant(f"say{at}z")) for at in range(exchanges)]
    return [{"role": "system", "content": "Be brief."}, *(turn for pair in turns for turn in pair)]


@pytest.mark.parametrize("template", [None, "llama3_1", "gemma", "qwen3", "phi3"])
def test_a_long_conversation_has_the_masks_that_rendering_every_turn_gives(tiny, template, monkeypatch):
    chat = long_chat(30)
    chat[6]["weight"] = 0
    got = conversation(tiny, chat, template, cache_dir="a")[0]
    monkeypatch.setattr(Template, "_in_segments", lambda *_: None)
    expected = conversation(tiny, chat, template, cache_dir="b")[0]
    assert [(t.ids.tolist(), t.supervised.tolist()) for t in got] == [
        (t.ids.tolist(), t.supervised.tolist()) for t in expected
    ]


@pytest.mark.parametrize("options", [{"max_length": 100_000}, {"max_length": 100, "overlong": "split"}], ids=str)
def test_the_turns_that_are_rendered_grow_linearly(tiny, monkeypatch, options):
    sizes, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda self, turns, *a, **k: sizes.append(len(turns)) or render(self, turns, *a, **k)
    )
    totals = []
    for exchanges in (100, 400):
        sizes.clear()
        conversation(tiny, long_chat(exchanges), cache_dir="cache", **options)
        totals.append(sum(sizes))
    assert totals[1] < 4.3 * totals[0]


@cache
def splitting_encoder(template):
    data = SupervisedDM(SMOL, chat_template=template and str(TEMPLATES / f"{template}.jinja"), overlong="split")
    return data.tokenization.encoder, data


@given(st.integers(1, 9), st.integers(0, 60), st.integers(40, 150), st.sampled_from([None, "qwen3"]))
def test_split_trains_each_reply_once_behind_the_system_turn_and_the_most_context_that_fits(
    exchanges, words, limit, template
):
    (text, data), chat = splitting_encoder(template), long_chat(exchanges, words)
    text.max_length = limit
    sequences = text.conversation(chat)
    assert re.findall(r"say(\d+)z", "".join(trained_text(data, t) for t in sequences)) == list(
        map(str, range(exchanges))
    )
    text.max_length = 10_000
    for tokens in sequences:
        shown, trained = (list(map(int, re.findall(r"say(\d+)z", f(data, tokens)))) for f in (text_of, trained_text))
        assert (
            len(tokens) <= limit
            and not tokens.cut
            and text_of(data, tokens).startswith("<|im_start|>system\nBe brief.<")
        )
        one_more = [chat[0], *chat[2 * shown[0] - 1 : 2 * trained[0] + 3]]
        assert shown[0] == 0 or len(text.conversation(one_more)[-1]) > limit


def test_split_cuts_and_counts_a_reply_that_cannot_fit_and_serves_groups_too(tiny):
    chat = [*long_chat(6), user("more"), assistant("red " * 200)]
    (example,), data = examples(SupervisedDM, [{"messages": chat}], model_name=tiny, max_length=90, overlong="split")
    assert [bool(tokens.cut) for tokens in example.sequences] == [False] * (len(example.sequences) - 1) + [True]
    assert data.inspect()["splits"]["train"]["truncated"] == 1
    rows = [{"messages": chat, "reward": 1}, {"messages": [*chat[:2], assistant("no")], "reward": 0}]
    (group,), _ = examples(GroupDM, rows, model_name=tiny, max_length=90, overlong="split")
    assert [t.ids.tolist() for t in group.sequences[:-1]] == [t.ids.tolist() for t in example.sequences]


@pytest.mark.parametrize("limit", range(100, 300, 13))
@pytest.mark.parametrize("template", [None, "qwen2_5"])
def test_truncation_leaves_no_turn_empty_and_counts_the_lost_replies(tiny, log, template, limit):
    step = [assistant("look " * 9, tool_calls=[{"function": {"name": "f"}}]), {"role": "tool", "content": "blue " * 30}]
    chat = [*long_chat(3, 40), user("ask " * 20), *step * 3, assistant("done")]
    (tokens,), data = conversation(tiny, chat, template, max_length=limit, overlong="truncate")
    text = text_of(data, tokens)
    assert not re.search(r"(user|system|assistant|<tool_response>)\s*(<\|im_end\|>|</tool_response>)", text)
    assert f"leaves {7 - trained_text(data, tokens).count('<|im_end|>')} replies untrained" in log.text
    assert "overlong: split" in log.text


def test_the_successful_agent_runs_train_each_turn_once():
    path = shared("data/groups/tau_airline.jsonl")
    options = {"columns": {"messages": "traj"}, "where": {"reward": 1}, "overlong": "split", "max_length": 4096}
    found, data = examples(SupervisedDM, path, model_name=SMOL, **options)
    runs, total = read_jsonl(path), 0
    for example in found:
        system, *turns = runs[example.row]["traj"]
        replies = "".join(trained_text(data, tokens) for tokens in example.sequences).split("<|im_end|>")[:-1]
        for reply, turn in zip(replies, [turn for turn in turns if turn["role"] == "assistant"], strict=True):
            calls = [json.dumps(call["function"]["name"]) for call in turn.get("tool_calls") or ()]
            assert all(said.strip() in reply for said in (turn["content"] or "", *calls))
        assert all(len(tokens) <= 4096 and system["content"] in text_of(data, tokens) for tokens in example.sequences)
        total += len(replies)
    assert (len(found), total) == (69, 733)


def test_lost_text_is_found_even_if_another_turn_has_its_words(tiny):
    calls = [{"function": {"name": "w", "arguments": {"city": city}}} for city in ("Paris", "Rome")]
    (tokens,), data = conversation(tiny, [user("city: Paris and Rome?"), assistant("", tool_calls=calls)], "gptoss")
    assert "Rome" in trained_text(data, tokens)
    chat = [user("Can you check it?"), assistant("Check it.", tool_calls=calls[:1])]
    (tokens,), data = conversation(tiny, chat, "llama3_1")
    assert "Check it." in trained_text(data, tokens)
