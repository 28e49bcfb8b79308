"""Each part of a reply is trained, in the model's own marks, and a tool's result stands with its call."""

import json
import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datamodules as d
from tests.data.test_templates import ORIGINALS, conversation
from tests.helpers import TEMPLATES, assistant, examples, plain, read_jsonl, shared, text_of, trained_text, user

QUOTED = ["</think>", "<think>", "<think>x</think>", "<|im_end|>", "<channel|>", "<|channel|>analysis<|message|>"]
QUOTED += ["<|channel>thought", "[/THINK]", "<tool_call>", "<tool_response>", "<|end|>"]
REPLY = st.fixed_dictionaries(
    {
        "reasoning": st.sampled_from(["", "field", "tags", "part"]),
        "quote": st.sampled_from(["", *QUOTED]),
        "has_text": st.booleans(),
    }
)
EXCHANGE = st.tuples(st.integers(0, 3).flatmap(lambda count: st.permutations(range(count))), REPLY, REPLY)


def call(number, item, name="stock"):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": {"item": item}}}


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call0000{number}", "content": text}


def planted(exchanges):
    """A conversation, all that its replies say, and for each turn of calls their results in the calls' order."""
    said, results, messages = [], [], []

    def words(kind, quote=""):
        said.append(f"{kind}{len(said)}z {quote} end{len(said)}z".replace("  ", " "))
        return said[-1]

    def reply(shape, calls=()):
        text = words("text", shape["quote"]) if shape["has_text"] or not calls else ""
        more = {"tool_calls": calls} if calls else {}
        if shape["reasoning"] == "tags":
            return assistant(f"<think>\n{words('thought')}\n</think>\n\n{text}", **more)
        if shape["reasoning"] == "part":
            parts = [{"type": "thinking", "thinking": words("thought")}, {"type": "text", "text": text}]
            return assistant(parts, **more)
        return assistant(text, **more, **{"reasoning": words("thought", shape["quote"])} if shape["reasoning"] else {})

    for at, (order, before, after) in enumerate(exchanges):
        messages.append(user(f"ask{at}z"))
        if order:
            messages.append(reply(before, [call(number, words("item")) for number in range(len(order))]))
            results.append([f"found{at}x{number}z" for number in range(len(order))])
            messages += [result(number, results[-1][number]) for number in order]
        messages.append(reply(after))
    return {"messages": messages}, said, results


@cache
def planted_rows():
    rows = []

    @settings(max_examples=12)
    @given(st.lists(EXCHANGE, min_size=1, max_size=2))
    def collect(exchanges):
        rows.append(planted(exchanges))

    collect()
    quoting = ({"reasoning": "field" * (at % 2), "quote": quote, "has_text": True} for at, quote in enumerate(QUOTED))
    return [*rows, *(planted([((), shape, shape)]) for shape in quoting)]


@pytest.mark.parametrize("template", ORIGINALS)
@pytest.mark.sampled(36)
def test_each_part_of_a_reply_is_among_the_targets_or_the_row_is_refused(tiny, template):
    options = {"chat_template": str(TEMPLATES / f"{template}.jinja"), "max_length": 20_000, "bad_rows": "skip"}
    found, data = examples(d.SupervisedDM, [row for row, *_ in planted_rows()], model_name=tiny, **options)
    for example in found:
        _, said, results = planted_rows()[example.row]
        trained = "".join(trained_text(data, tokens) for tokens in example.sequences)
        assert [words for words in said if trained.count(words) != 1] == [], trained
        assert not re.search(r"ask\dz|found\d", trained)
        for expected in results:
            texts = (text_of(data, tokens) for tokens in example.sequences)
            assert re.findall("|".join(expected), next(text for text in texts if expected[0] in text)) == expected
    row_report = data.prepared_splits["train"].row_report
    refusals = {row_report.remark(row).message[:60] for row in row_report.rows_by_outcome()[0].get("bad_row", ())}
    assert refusals <= {"the reply has reasoning, and the chat template leaves no pla"}


def trained(tiny, messages, template=None, **options):
    sequences, data = conversation(tiny, messages, template, **options)
    return "".join(trained_text(data, tokens) for tokens in sequences).removesuffix("<|im_end|>")


@pytest.mark.parametrize(
    "template, opening, closing",
    [
        ("gemma4", "<|channel>thought\n", "\n<channel|>"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("mistral_large_4", "[THINK]", "[/THINK]"),
        ("qwen3", "<think>\n", "\n</think>\n\n"),
        ("deepseek_r1_distill", "", "\n</think>\n\n"),
    ],
)
def test_reasoning_is_trained_in_the_models_marks_whichever_way_it_was_written(tiny, template, opening, closing):
    for turns in (
        [assistant("Five.", reasoning_content="Add.")],
        [assistant("<think>\nAdd.\n</think>\n\nFive.")],
        [assistant(f"{opening}Add.{closing}Five.")],
        [assistant("Add.", channel="analysis"), assistant("Five.", channel="final")],
    ):
        assert trained(tiny, [user("2+3?"), *turns], template).startswith(f"{opening}Add.{closing}Five.")


@pytest.mark.parametrize("answer", ["4", '{"left": 4}', 'It says "4".\nThat is all.'])
def test_a_reply_after_a_result_is_trained_whole_behind_its_real_generation_prompt(tiny, tokenizer, answer):
    chat = [user("Left?"), assistant("", thinking="Look.", tool_calls=[call(0, "pins")]), result(0, answer)]
    (_, tokens), data = conversation(tiny, [*chat, assistant("Four.", thinking="So.")], "gptoss")
    source = data.tokenization.template.source
    prompt = tokenizer.apply_chat_template(chat, chat_template=source, add_generation_prompt=True, tokenize=False)
    assert text_of(data, tokens) == prompt + trained_text(data, tokens) and "Look." in prompt
    assert trained_text(data, tokens).startswith("<|channel|>analysis<|message|>So.")
    assert not data.inspect()["splits"]["train"]["noted"]


@pytest.mark.parametrize("are_control_tokens", [False, True])
def test_a_prompt_that_opens_the_reasoning_itself_gets_no_second_mark(tiny, are_control_tokens):
    tags = {"special_tokens": ["<think>", "</think>"]} if are_control_tokens else {}
    rows = [{"prompt": [user("Q"), assistant("<think>\nSo")], "completion": " be it.\n</think>\n\nYes"}]
    for template in ("qwen3_5_think", "deepseek_r1_distill", "qwen3"):
        ((example,), data) = examples(
            d.SupervisedDM, rows, model_name=tiny, chat_template=str(TEMPLATES / f"{template}.jinja"), **tags
        )
        text = text_of(data, example.sequences[0])
        assert "<think>\nSo be it.\n</think>\n\nYes" in text and text.count("<think>") == 1
        assert example.sequences[0].ids.tolist() == data.tokenizer(text)["input_ids"]
    assert trained(tiny, [user("Q"), assistant("<think>\n\n</think>\n\nHi")], "deepseek_r1_distill").startswith(
        "\n</think>"
    )


CALLS = assistant("", tool_calls=[call(0, "pins"), call(1, "nuts", "price")])
CLEAN = [user("Q"), CALLS, result(0, "9"), result(1, "2"), assistant("Done.")]


def blocks(key, *items):
    return [{"type": key, **item} for item in items]


@pytest.mark.parametrize(
    "turns",
    [
        [CALLS, result(1, "2"), result(0, "9"), assistant("Done.")],
        [
            CALLS,
            {"role": "tool", "name": "price", "content": "2"},
            {"role": "tool", "content": "9"},
            assistant("Done."),
        ],
        [CALLS, {"role": "tool", "content": "2"}, result(0, "9"), assistant("Done.")],
        [
            CALLS,
            user(blocks("tool_result", *({"tool_use_id": f"call0000{n}", "content": t} for n, t in ("12", "09")))),
            assistant("Done."),
        ],
        [
            {**CALLS, "content": "Done.", "tool_responses": [{"name": "price", "response": 2}, {"response": "9"}]},
        ],
        [
            assistant('{"item": "pins"}', channel="commentary", recipient="functions.stock"),
            assistant('{"item": "nuts"}', channel="commentary", recipient="functions.price"),
            *({"role": "tool", "content": text, "channel": "commentary"} for text in "92"),
            assistant("Done.", channel="final"),
        ],
        [CALLS, assistant("Done.", tool_responses=[{"name": "price", "response": 2}, {"response": 9}])],
        [CALLS, {"role": "user", "tool_responses": [{"response": 9}, {"response": 2}]}, assistant("Done.")],
        *(
            [CALLS, {"role": "tool", "content": "2", **link}, {"role": "tool", "content": "9"}, assistant("Done.")]
            for link in ({"tool_name": "price"}, {"id": "call00001"})
        ),
        [
            CALLS,
            {"author": {"role": "tool", "name": "functions.price"}, "content": "2"},
            {"author": {"role": "tool"}, "content": "9"},
            {"author": {"role": "assistant"}, "content": [{"type": "text", "text": "Done."}]},
        ],
    ],
)
def test_results_follow_their_calls_in_every_spelling(tiny, turns):
    options = {"model_name": tiny, "chat_template": str(TEMPLATES / "qwen2_5.jinja")}
    rows = [{"messages": CLEAN}, {"messages": [user("Q"), *turns]}]
    (clean, other), data = examples(d.SupervisedDM, rows, **options)
    assert plain([clean]) == plain([other]) and data.inspect()["splits"]["train"]["unread_columns"] == []


@pytest.mark.parametrize(
    "content, text",
    [
        (["a.txt", "b.txt"], '["a.txt", "b.txt"]'),
        ([{"title": "T", "text": "body", "image_url": "u"}], '[{"title": "T", "text": "body", "image_url": "u"}]'),
        ([], "[]"),
        ([{"type": "text", "text": "a"}, {"text": "b"}], "ab"),
    ],
)
def test_a_result_that_is_a_list_is_joined_only_if_it_lists_parts(content, text):
    chat = [CALLS, user("Any news?"), result(1, "2"), result(0, content)]
    messages = d.read_messages(d.Row(json.dumps({"messages": chat})), "messages")
    assert [turn["content"] for turn in messages[2:]] == [text, "2"]


@pytest.mark.parametrize("template", ["gptoss", "glm5", "gemma4", "qwen3", "inkling"])
def test_a_reply_that_was_cut_off_is_the_start_of_the_finished_one(tiny, template):
    for more in ({"reasoning_content": "Think."}, *[{}] * (template in ("gptoss", "inkling"))):
        whole = trained(tiny, [user("Q"), assistant("It is Oslo.", **more)], template)
        cut = trained(tiny, [user("Q"), assistant("It is", finish_reason="length", **more)], template)
        assert cut == whole.partition(" Oslo.")[0]


def test_calls_in_a_groups_answers_and_in_a_battles_responses_are_kept(tiny):
    answers = [{"text": "", "tool_calls": [call(0, "pins")], "reasoning_content": "Look.", "reward": 1}]
    rows = [{"prompt": "Q", "completions": [*answers, {"text": "No.", "reward": 0}]}]
    (group,), data = examples(d.GroupDM, rows, model_name=tiny)
    assert re.search("Look.*pins", trained_text(data, group.sequences[0]), re.DOTALL)
    other = [*CLEAN[:2], result(0, "71"), result(1, "72"), assistant("Over.")]
    (battle,), data = examples(
        d.ArenaDM, [{"conversation_a": CLEAN, "conversation_b": other, "winner": "a"}], model_name=tiny
    )
    assert re.search(r"A:.*pins.*9.*Done\..*B:.*pins.*71.*Over\.", text_of(data, battle.sequences[0]), re.DOTALL)


def test_ids_that_are_reused_from_turn_to_turn_are_matched_within_their_turn():
    again = [assistant("", tool_calls=[call(1, "bolts"), call(0, "rods")]), result(0, "rods: 5"), result(1, "bolts: 3")]
    messages = d.read_messages(d.Row(json.dumps({"messages": [*CLEAN[:-1], *again]})), "messages")
    assert [turn["content"] for turn in messages if turn["role"] == "tool"] == ["9", "2", "bolts: 3", "rods: 5"]
    assert json.loads(json.dumps(messages))[:4] == CLEAN[:4]


@pytest.mark.parametrize(
    "turns, cause",
    [
        ([CALLS, result(0, "9"), result(7, "2")], "has the id 'call00007', and no call"),
        ([CALLS, result(1, "2")], "the call of 'stock' has no result"),
        ([assistant("", tool="stock", tool_input="pins")], "keys that are not read: tool, tool_input"),
        ([assistant(None, invocations=[{"f": 1}]), result(0, "9")], "keys that are not read: invocations"),
        ([assistant(" "), result(0, "9")], "follows an empty turn"),
    ],
)
def test_a_lost_call_or_result_is_refused_with_its_line(tiny, turns, cause):
    rows = [{"messages": CLEAN}, {"messages": [user("Q"), *turns, assistant("Done.")]}]
    with pytest.raises(d.PacklightError, match=f"row 1, field 'messages.*{cause}"):
        examples(d.SupervisedDM, rows, model_name=tiny)


def test_a_call_that_is_written_as_text_trains_and_an_empty_reply_can_be_declared(tiny):
    assert "stock(pins)" in trained(tiny, [user("Q"), assistant("stock(pins)", step=1), result(0, "9"), assistant("9")])
    rows = [{"prompt": "Q", "chosen": [assistant("a")], "rejected": [assistant("", model="small")]}]
    with pytest.raises(d.PacklightError, match=r"columns '\{rejected.model: null\}'"):
        examples(d.PreferenceDM, rows, model_name=tiny)
    assert len(examples(d.PreferenceDM, rows, model_name=tiny, columns={"rejected.model": None})[0]) == 1


def test_a_tasks_own_keys_in_a_message_reach_the_template(tiny):
    source = "{% for m in messages %}<{{ m.role }}>{{ m.mood }}{{ m.content }}<|im_end|>{% endfor %}"
    data = d.SupervisedDM(tiny, chat_template=source + "{{ '<assistant>' if add_generation_prompt }}")
    (tokens,) = data.tokenization.encoder.replies([{**user("Q"), "mood": "calm "}], ("A",))
    assert text_of(data, tokens) == "<user>calm Q<|im_end|><assistant>A<|im_end|>"


def fault(tiny, name, template):
    path, source = shared(f"faults/{name}.jsonl"), template and str(TEMPLATES / f"{template}.jinja")
    found, data = examples(d.SupervisedDM, path, model_name=tiny, chat_template=source)
    targets = ["".join(trained_text(data, tokens) for tokens in example.sequences) for example in found]
    return read_jsonl(path), targets, [text_of(data, example.sequences[-1]) for example in found]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "gemma4", "gptoss", None])
def test_the_files_of_known_faults(tiny, template):
    assert re.search(r"90\D*7\D*90 nails", fault(tiny, "results_out_of_order", template)[2][0])
    for row, target, _ in zip(*fault(tiny, "reply_mentions_think_tag", template), strict=True):
        assert row["messages"][1]["content"].removeprefix("<think>\nThey want a split.\n</think>\n\n") in target
    _, (target,), (text,) = fault(tiny, "gemma4_tool_responses", template)
    assert re.search(r"nails.*90.*Ninety", text, re.DOTALL) and "90" not in target
    for name in ("gptoss_reasoning_then_tool", "gptoss_reasoning_json_result"):
        assert re.search("Look it up.*It says 90.*Ninety", fault(tiny, name, template)[1][0], re.DOTALL)
    harmony, field = (fault(tiny, name, template)[1][0] for name in ("harmony_channels", "reasoning_field"))
    assert harmony == field and ("<think>" in field) == (template in ("qwen2_5", "qwen3", None))
    if template == "gemma4":
        assert fault(tiny, "gemma4_native_thought", template)[1][0].startswith(
            "<|channel>thought\nThree and four.\n<ch"
        )
    with pytest.raises(d.PacklightError, match=r"line 1, field 'messages\[1\]'.*action, action_input"):
        fault(tiny, "calls_under_unknown_keys", template)
