"""No row is misread: whatever it says reaches the model, is refused, or is named."""

import json

import datasets
import pytest

import datamodules as d
from datamodules.gsm8k import exact_match
from tests.helpers import assistant, examples, plain, text_of, trained_text, user

QUESTION = {"prompt": "Why?"}
ROWS = {
    d.PreferenceDM: [{**QUESTION, "chosen": "cat", "rejected": "dog"}],
    d.GroupDM: [{**QUESTION, "completion": "cat", "reward": 1}, {**QUESTION, "completion": "dog", "reward": 0}],
    d.FeedbackDM: [{**QUESTION, "completion": "cat", "label": True}],
    d.SupervisedDM: [{**QUESTION, "completion": "cat"}],
    d.GSM8KDM: [{"question": "Why?", "answer": "#### 4"}],
    d.ArenaDM: [{**QUESTION, "response_a": "cat", "response_b": "dog", "winner": "a"}],
    d.CriticDM: [{**QUESTION, "continuation": "cat", "rating": 1}],
    d.ProcessRewardDM: [{**QUESTION, "completions": ["cat"], "labels": [True]}],
}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
FUNCTION = {"name": "tide", "description": "WORD", "parameters": SCHEMA}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Leith"}}}


def unread(data, split="train"):
    return data.inspect()["splits"][split]["unread_columns"]


def same(name, data_class, rows, expected, **options):
    got, wanted = (plain(examples(data_class, own, model_name=name, **options)[0]) for own in (rows, expected))
    assert got == wanted
    return True


@pytest.mark.parametrize("data_class", ROWS, ids=lambda cls: cls.__name__)
def test_what_belongs_to_a_prompt_reaches_the_model_once_in_every_task(tiny, data_class):
    columns = [
        *({name: "WORD"} for name in ("context", "input", "system", "system_prompt", "System Message")),
        {"context": ["first", "WORD"]},
        {"history": [["Hi", "WORD"]]},
        {"history": [user("WORD"), assistant("Hello")]},
        {"systemInstruction": {"parts": [{"text": "WORD"}]}},
        {"functions": [FUNCTION]},
        {"tools": json.dumps([FUNCTION])},
        {"prompt" if "prompt" in ROWS[data_class][0] else "question": "Why WORD?", "context": "WORD"},
    ]
    for more in columns:
        (example,), data = examples(data_class, [row | more for row in ROWS[data_class]], model_name=tiny)
        assert text_of(data, example.sequences[0]).count("WORD") == 1 and unread(data) == [], more
        assert "WORD" not in trained_text(data, example.sequences[0])


@pytest.mark.parametrize("data_class", ROWS, ids=lambda cls: cls.__name__)
def test_other_columns_cost_one_log_line_media_are_refused_and_an_empty_prompt_is_counted(tiny, data_class, log):
    rows, metadata = ROWS[data_class], {"Source": "web", "votes": 0, "blank": "", "none": None, "images": []}
    found, data = examples(
        data_class,
        [row | metadata for row in rows],
        model_name=tiny,
        overlap="allow",
        test_data=[row | metadata for row in rows],
    )
    assert unread(data) == unread(data, "test") == ["Source", "votes"] and log.text.count("Source, votes") == 1
    assert plain(found) == plain(examples(data_class, rows, model_name=tiny)[0])
    for media in ("images", "audio", "videos"):
        with pytest.raises(d.PacklightError, match=f"field '{media}'.*text only"):
            examples(data_class, [row | {media: ["a.file"]} for row in rows], model_name=tiny)
    with_all = [row | {"images": ["a.jpg"], "context": "WORD"} for row in rows]
    assert same(tiny, data_class, with_all, rows, columns={"images": None, "context": None})
    key = "prompt" if "prompt" in rows[0] else "question"
    report = examples(data_class, [row | {key: " "} for row in rows], model_name=tiny)[1].inspect()
    assert report["splits"]["train"]["noted"] == {"empty_prompt": len(rows)}


def test_a_users_own_task_has_its_unread_columns_and_message_keys_named(cli, tiny, log):
    class Chats(d.TaskDataset):
        def examples(self, row):
            return [d.Example(self.text.conversation(d.read_messages(row, "chat")), {"stars": row.number("stars")})]

    class ChatDM(d.BaseDM):
        dataset_class = Chats

    reply = assistant("a", mood="glad", tool_calls=[{**CALL, "cost": 3}])
    data = ChatDM(tiny, [{"chat": [user("q"), reply], "Stars": 4, "context": "c", "\x1b[2J": 1}])
    assert unread(data) == ["\x1b[2J", "chat.cost", "chat.mood", "context"]
    assert "\\x1b[2J" in log.text and "\x1b" not in "".join(record.getMessage() for record in log.records)


AGENT = {
    "tools": [FUNCTION],
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Tide?"),
        assistant("I look.", tool_calls=[CALL]),
        {"role": "tool", "content": '{"at": 5}'},
        assistant("At five."),
    ],
}
FORMATS = {
    "OpenAI": {
        "functions": [FUNCTION],
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            user("Tide?"),
            assistant("I look.", function_call={"name": "tide", "arguments": '{"port": "Leith"}'}, refusal=None),
            {"role": "function", "content": '{"at": 5}'},
            assistant("At five."),
        ],
    },
    "OpenAI's responses": {
        "instructions": "Be brief.",
        "tools": [FUNCTION],
        "messages": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
            assistant([{"type": "output_text", "text": "I look."}]),
            {"type": "function_call", "call_id": "1", "name": "tide", "arguments": '{"port": "Leith"}'},
            {"type": "function_call_output", "call_id": "1", "output": '{"at": 5}'},
            assistant("At five."),
        ],
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "tide", "description": "WORD", "input_schema": SCHEMA}],
        "messages": [
            user("Tide?"),
            assistant(
                [
                    {"type": "text", "text": "I look."},
                    {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Leith"}},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": '{"at": 5}'}]}]),
            assistant("At five."),
        ],
    },
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {
                "role": "model",
                "parts": [{"text": "I look."}, {"functionCall": {"name": "tide", "args": {"port": "Leith"}}}],
            },
            {"role": "function", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 5}}}]},
            {"role": "model", "parts": [{"text": "At five."}]},
        ],
    },
    "Bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "WORD", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            user([{"text": "Tide?"}]),
            assistant(
                [{"text": "I look."}, {"toolUse": {"toolUseId": "1", "name": "tide", "input": {"port": "Leith"}}}]
            ),
            user([{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 5}}]}}]),
            assistant([{"text": "At five."}]),
        ],
    },
    "ms-swift": {
        "tools": json.dumps([FUNCTION]),
        "messages": [
            *AGENT["messages"][:2],
            assistant("I look."),
            {"role": "tool_call", "content": json.dumps(CALL["function"])},
            {"role": "tool_response", "content": '{"at": 5}'},
            assistant("At five.", loss=True),
        ],
    },
    "LLaMA-Factory": {
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
        "messages": [
            user([{"type": "text", "value": "Tide?"}]),
            assistant(
                [
                    {"type": "text", "value": "I look."},
                    {"type": "tool_call", "value": '{"name": "tide", "parameters": {"port": "Leith"}}'},
                ]
            ),
            {"role": "tool", "content": [{"type": "text", "value": '{"at": 5}'}], "loss_weight": 0.0},
            assistant([{"type": "text", "value": "At five."}], loss_weight=1.0),
        ],
    },
    "printed by Python": {name: repr(value) for name, value in AGENT.items()},
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_trainers_way_to_write_an_agents_run(tiny, name):
    found, data = examples(d.SupervisedDM, [FORMATS[name]], model_name=tiny)
    assert plain(found) == plain(examples(d.SupervisedDM, [AGENT], model_name=tiny)[0]) and unread(data) == []


def test_other_shapes_of_a_conversation(tiny):
    chat = [{"role": "system", "content": "s"}, user("a"), assistant("b"), user("c"), assistant("d")]
    xtuner = {"conversation": [{"system": "s", "input": "a", "output": "b"}, {"input": "c", "output": "d"}]}
    assert same(tiny, d.SupervisedDM, [xtuner, {"messages": chat[:4], "response": "d"}], [{"messages": chat}] * 2)
    swift = {"system": "s", "query": "c", "response": "d", "history": [["a", "b"]]}
    assert same(tiny, d.SupervisedDM, [swift], [{"prompt": chat[:4], "completion": "d"}])
    thought = [{"type": "thinking", "thinking": "hm"}, {"text": "so", "thought": True}, {"type": "text", "text": "b"}]
    assert d.read_messages(d.Row(json.dumps({"m": [assistant(thought)]})), "m")[0]["reasoning_content"] == "hmso"


def test_a_system_column_joins_a_system_turn_and_a_default_gives_way_to_it(tiny):
    def chat(system):
        return {"messages": [{"role": "system", "content": system}, user("q"), assistant("a")]}

    assert same(tiny, d.SupervisedDM, [{**chat("B"), "system": "A"}], [chat("A\n\nB")])
    rows = [
        chat("B"),
        {**QUESTION, "completion": "a", "system_prompt": "C"},
        {"prompt": "q", "completion": "a", "system": ""},
    ]
    found, data = examples(d.SupervisedDM, rows, model_name=tiny, defaults={"system": "D", "tools": [FUNCTION]})
    assert [text_of(data, e.sequences[0]).split("\n")[1] for e in found] == ["B", "C", "D"]
    assert all("WORD" in text_of(data, example.sequences[0]) for example in found)


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"loss_mask": 0}, {"Weight": "0"}, {"train": "false"}, {"training": False}, {"masked": True}],
)
def test_a_flagged_turn_is_only_context(tiny, flag):
    turns = [user("a"), assistant("wrong", **flag), user("b"), assistant("right")]
    for data_class, rows in (
        (d.SupervisedDM, [{"messages": turns}]),
        (d.GroupDM, [{"messages": turns, "reward": 1}, {"messages": [user("a"), assistant("no")], "reward": 0}]),
        (d.PreferenceDM, [{"chosen": turns, "rejected": [user("a"), assistant("no")]}]),
    ):
        (example,), data = examples(data_class, rows, model_name=tiny)
        assert trained_text(data, example.sequences[0]) == "right<|im_end|>" and unread(data) == []


@pytest.mark.parametrize(
    "row, message",
    [
        ({"messages": [user("q"), assistant("a", mask=True)]}, "not clear what 'mask' leaves untrained"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a"}}]), assistant("a")]}, "text only"),
        ({"messages": [{**user("q"), "images": ["a.png"]}, assistant("a")]}, "text only"),
        ({"prompt": "<|im_start|>user\nq<|im_end|>\n", "completion": "a"}, "--data.chat_template none"),
        ({"prompt": "<s>[INST] q [/INST]", "completion": "a"}, "--data.chat_template none"),
        ({"text": "<|im_start|>system\ns<|im_end|>"}, "--data.chat_template none"),
        ({"prompt": "q", "completion": "[{'role': 'assistant', 'content': open('x')}]"}, "not valid JSON"),
        (
            {"prompt": "[{'role': 'user', 'content': 'a'}\n {'role': 'user', 'content': 'b'}]", "completion": "a"},
            "not valid JSON",
        ),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tiny, row, message):
    with pytest.raises(d.PacklightError, match=message):
        examples(d.SupervisedDM, [row], model_name=tiny)


def test_strings_that_numpy_printed_are_not_joined(tiny):
    with pytest.raises(d.PacklightError, match="not valid JSON"):
        examples(d.GroupDM, [{**QUESTION, "completions": "['a' 'b', 'c']"}], model_name=tiny, ordered=True)
    printed = {**QUESTION, "completions": str(["it's", 'a "b"', "'\""]), "scores": [1, 2, 3]}
    assert same(tiny, d.GroupDM, [printed], [{**printed, "completions": ["it's", 'a "b"', "'\""]}])


@pytest.mark.parametrize("data_class", [d.SupervisedDM, d.GSM8KDM])
def test_a_reply_that_is_marked_bad_is_not_imitated(tiny, log, data_class):
    rows = [
        ROWS[data_class][0] | label for label in ({"label": True}, {"label": "FALSE"}, {"kto_tag": 0}, {"label": 7})
    ]
    found, data = examples(data_class, rows, model_name=tiny)
    assert [example.row for example in found] == [0, 3] and unread(data) == ["label"]
    assert "2 dropped (marked_bad)" in log.text and "FeedbackDM" in log.text


def test_a_prompt_beside_whole_sides_goes_first_unless_they_hold_it(tiny):
    def pair(*turns, **more):
        return {"chosen": [*turns, assistant("x")], "rejected": [*turns, assistant("y")], **more}

    earlier, system = [user("a"), assistant("b")], {"role": "system", "content": "s"}
    rows = [pair(user("c"), prompt=earlier), pair(user("c"), prompt="a"), pair(user("c"), prompt=[system, user("c")])]
    rows += [pair(user("c d"), prompt=" c  d\n")]
    expected = [pair(*earlier, user("c")), pair(user("a\n\nc")), pair(system, user("c")), pair(user("c d"))]
    assert same(tiny, d.PreferenceDM, rows, expected)


@pytest.mark.parametrize("data_class", [d.PreferenceDM, d.GroupDM, d.FeedbackDM, d.SupervisedDM])
def test_a_reply_goes_on_from_a_prompt_that_ends_in_its_start(tiny, data_class):
    rows = [row | {"prompt": [user("Pet?"), assistant("It is a\n")]} for row in ROWS[data_class]]
    (example,), data = examples(data_class, rows, model_name=tiny)
    assert text_of(data, example.sequences[0]).endswith(
        "Pet?<|im_end|>\n<|im_start|>assistant\nIt is a\ncat<|im_end|>\n"
    )
    assert trained_text(data, example.sequences[0]) == "cat<|im_end|>"


def test_other_shapes_of_a_pair(tiny):
    rows = [
        {"messages": [user("Why?"), assistant("cat")], "rejected_response": "dog"},
        {"messages": [user("Why?"), assistant("cat")], "rejected_messages": [user("Why?"), assistant("dog")]},
        {"messages": [user("Why?"), assistant("cat")], "chosen": "cat", "rejected": "dog"},
        {"query": "Why?", "response": "cat", "rejected_response": "dog"},
        {**QUESTION, "response_a": "dog", "response_b": "cat", "winner": "B>>A"},
        {"prompt": '["Why?"]', "response_a": '["cat"]', "response_b": '["dog"]', "winner_model_a": 1},
        {
            "conversation_a": [user("Why?"), assistant("dog")],
            "conversation_b": [user("Why?"), assistant("cat")],
            "winner": "b",
        },
    ]
    found, data = examples(d.PreferenceDM, [*rows, {**rows[4], "winner": "A=B"}], model_name=tiny)
    assert plain(found) == plain(examples(d.PreferenceDM, ROWS[d.PreferenceDM] * len(rows), model_name=tiny)[0])
    assert data.inspect()["splits"]["train"]["dropped"] == {"tie": 1} and unread(data) == []


def test_the_spellings_of_a_winner(tiny):
    winners = ["A>B", "[[A>>B]]", "Model A", "B>A", "A<B", "response_b", "A=B", "Draw", "tie (bothbad)"]
    found, _ = examples(d.ArenaDM, [ROWS[d.ArenaDM][0] | {"winner": winner} for winner in winners], model_name=tiny)
    assert [example.values["label_probabilities"].argmax() for example in found] == [0] * 3 + [1] * 3 + [2] * 3
    with pytest.raises(d.PacklightError, match=r"found 1.*--data\.relabel"):
        examples(d.ArenaDM, [ROWS[d.ArenaDM][0] | {"winner": 1}], model_name=tiny)


def test_plain_text_is_trained_whole_with_no_template(tiny):
    text = "Tides rise " * 20
    (example,), data = examples(d.SupervisedDM, [{"text": text}], model_name=tiny)
    assert trained_text(data, example.sequences[0]) == text + "<|im_end|>" and "im_start" not in text_of(
        data, example.sequences[0]
    )
    (example,), data = examples(d.SupervisedDM, [{"text": text}], model_name=tiny, max_length=16, overlong="split")
    assert "".join(trained_text(data, tokens) for tokens in example.sequences) == text + "<|im_end|>"


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_says_which_ids_are_trained(tiny, mask):
    assert same(
        tiny, d.PretokenizedDM, [{"input_ids": [5, 6, 7], mask: [0, 0, 1]}], [{"ids": [5, 6, 7], "prompt_ids": [5, 6]}]
    )


def test_class_labels_are_read_by_name(tiny):
    steps = {**QUESTION, "completions": ["a", "b"]}
    cases = [
        (
            d.ProcessRewardDM,
            steps,
            "labels",
            [0, 1],
            datasets.List(datasets.ClassLabel(names=["+", "-"])),
            [True, False],
        ),
        (d.FeedbackDM, ROWS[d.FeedbackDM][0], "label", 0, datasets.ClassLabel(names=["good", "bad"]), True),
        (d.ArenaDM, ROWS[d.ArenaDM][0], "winner", 0, datasets.ClassLabel(names=["tie", "model_a"]), "tie"),
        (d.CriticDM, ROWS[d.CriticDM][0], "rating", 1, datasets.ClassLabel(names=["3", "5"]), 5),
        (d.CriticDM, ROWS[d.CriticDM][0], "rating", 1, datasets.ClassLabel(names=["poor", "fine"]), 1),
    ]
    for data_class, row, column, stored, feature, meant in cases:
        dataset = datasets.Dataset.from_list([row | {column: stored}]).cast_column(column, feature)
        dataset.to_parquet("a.parquet")
        assert all(same(tiny, data_class, source, [row | {column: meant}]) for source in (dataset, "a.parquet"))


def test_steps_with_only_the_index_of_the_first_wrong_one(tiny):
    rows = [{"problem": "q", "steps": ["a", "b", "c"], "label": index} for index in (1, -1, "0")]
    labels = [[True, False], [True] * 3, [False]]
    expected = [{"prompt": "q", "completions": ["a", "b", "c"][: len(own)], "labels": own} for own in labels]
    assert same(tiny, d.ProcessRewardDM, rows, expected)
    with pytest.raises(d.PacklightError, match="index of the first wrong step"):
        examples(d.ProcessRewardDM, [rows[0] | {"label": 3}], model_name=tiny)


@pytest.mark.parametrize(
    "generation, answer, right",
    [
        (r"\boxed{18} dollars for 2 days", "#### 18", True),
        (r"So \boxed{\$1{,}800 \text{ a week}} in 7 days", "#### 1,800", True),
        ("It is \u22123", "#### -3", True),
        ("It is \u22123", "#### 3", False),
        ("#### Step 1\nAdd them to get 18.", "#### 18", True),
        ("#### 1. Add\nThat gives 7.\n#### 18\nin 2 days", "#### 18", True),
        (r"\frac{1}{2}", r"\frac{3}{2}", False),
        (r"\boxed{\dfrac12}", "#### 0.5", True),
        (r"\boxed{x^2}", "#### 2", False),
        ("9" * 100_000, "#### 9", False),
    ],
    ids=range(10),
)
def test_final_answers(generation, answer, right):
    assert exact_match(generation, answer) is right


@pytest.mark.timeout(0)  # math-verify has an alarm of its own.
def test_formulas_are_compared_with_answer_format_latex_and_refused_without(tiny):
    rows = [
        {"problem": "q", "solution": r"So it is $\boxed{\frac{\sqrt{3}}{2}}$."},
        {"problem": "p", "solution": "s", "answer": "x^2+1"},
    ]
    data = d.GSM8KDM(tiny, rows, test_data=rows, overlap="allow", answer_format="latex", val_fraction=0)
    assert trained_text(data, data.dataset("train")[1].sequences[0]) == "s<|im_end|>"
    batch = data.collator("test")(list(data.dataset("test")))
    assert data.generation_metrics(batch, [r"\boxed{\sqrt{3}/2}", r"\boxed{1 + x^2}"]) == {"exact_match": [True, True]}
    assert data.generation_metrics(batch, [r"\boxed{\frac{3}{2}}", r"\boxed{1}"]) == {"exact_match": [False, False]}
    for row in rows:
        with pytest.raises(d.PacklightError, match="answer_format latex"):
            examples(d.GSM8KDM, [row], "test", model_name=tiny)


@pytest.mark.parametrize(
    "data_class, row, wanted",
    [
        (d.SupervisedDM, {"prompt": "Name the category.", "input": "cat", "completion": "a"}, "category.\n\ncat<"),
        (d.SupervisedDM, {"messages": [user("Quote."), assistant("Sky.")], "context": "Sky."}, "Quote.\n\nSky.<"),
        (d.SupervisedDM, {"prompt": [user("q"), assistant("Paris.")], "completion": "Paris."}, "assistant\nParis.<"),
        (d.SupervisedDM, {**QUESTION, "completion": "[{'name': None, 'role': 'assistant', 'content': 'a'}]"}, "\na<"),
        (d.SupervisedDM, {**QUESTION, "completion": "a", "functions": ["len"], "history": ["made"]}, "\nWhy?<"),
        (d.SupervisedDM, {**QUESTION, "completion": "a", "context": "N/A"}, "\nWhy?<"),
        (d.SupervisedDM, {"instruction": "Why?", "input": "N/A", "output": "a"}, "\nWhy?<"),
        (d.ProcessRewardDM, {**QUESTION, "input": "x=3", "steps": ["a"], "labels": [1]}, "x=3\n\nWhy?"),
        (d.ProcessRewardDM, {**QUESTION, "context": "x=3", "steps": ["x=3"], "labels": [1]}, "x=3\n\nWhy?"),
        (
            d.PreferenceDM,
            {**QUESTION, "chosen": [user("q"), assistant("Why?")], "rejected": [user("q"), assistant("b")]},
            "Why?\n\nq<",
        ),
    ],
)
def test_a_text_is_neither_lost_nor_doubled_because_another_looks_like_it(tiny, data_class, row, wanted):
    relabel = {"context": {"N/A": ""}, "input": {"N/A": None}}
    (example,), data = examples(data_class, [row], model_name=tiny, relabel=relabel)
    assert wanted in text_of(data, example.sequences[0])


def test_parts_of_a_row_that_disagree_are_refused_or_named(tiny):
    row = {"prompt": "Title", "messages": [user("q")], "completion": "a", "label": True}
    assert unread(examples(d.FeedbackDM, [row], model_name=tiny)[1]) == ["messages"]
    with pytest.raises(d.PacklightError, match="ends in a reply, and the row has another"):
        examples(
            d.PreferenceDM, [{"messages": [user("q"), assistant("a")], "chosen": "b", "rejected": "c"}], model_name=tiny
        )
    call = {"role": "tool_call", "content": json.dumps(CALL["function"]), "loss": False}
    with pytest.raises(d.PacklightError, match="only one of them is trained"):
        examples(d.SupervisedDM, [{"messages": [user("q"), assistant("a"), call]}], model_name=tiny)


def test_mixed_numbers_and_formulas_are_not_taken_for_their_digits():
    assert exact_match(r"\boxed{2\frac{1}{2}}", "#### 2.5") and not exact_match(r"#### 2\sqrt{3}", "#### 2")
