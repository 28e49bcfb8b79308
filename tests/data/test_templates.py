"""Masks on unmodified chat templates."""

import json
from pathlib import Path

import datasets
import pytest

from datamodules import PacklightError, PreferenceDM, SupervisedDM
from tests.helpers import TEMPLATES, assistant, examples, shared, text_of, tokenizer_name, trained_text, user

ORIGINALS = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if "_training" not in file.stem)
DIALOGUE = [user("Umber one?"), assistant("Amber one."), user("Umber two?"), assistant("Amber two.")]
TOKENIZERS = ["smol", "phi-3-mini", "qwen2.5"]


def conversation(name, messages, template=None, row=None, **options):
    template = template and str(TEMPLATES / f"{template}.jinja")
    rows = [{"messages": messages, **(row or {})}]
    (example,), data = examples(SupervisedDM, rows, model_name=name, chat_template=template, **options)
    return example.sequences, data


@pytest.mark.parametrize("template", ORIGINALS)
@pytest.mark.sampled(36)
def test_each_reply_is_trained_once_with_a_stop_and_no_user_text(tiny, template):
    sequences, data = conversation(tiny, DIALOGUE, template)
    trained = "".join(trained_text(data, tokens) for tokens in sequences)
    assert [trained.count(message["content"]) for message in DIALOGUE] == [0, 1, 0, 1] and "Umber" not in trained
    assert trained.endswith("<|im_end|>") and len(trained.replace("<|im_end|>", "")) < 150


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_equal_apply_chat_template(name):
    texts = ["plain", "  spaces  ", "\n\nnewlines\n", "Cost: $7 😀 é", ""]
    chats = [
        [{"role": "system", "content": "Be brief."}, user(a), assistant(b), user(b), assistant(a)]
        for a in texts
        for b in texts
        if (a + b).strip()  # A row whose replies are all blank is dropped.
    ]
    found, data = examples(SupervisedDM, [{"messages": chat} for chat in chats], model_name=tokenizer_name(name))
    stop = "<|end|>" if name == "phi-3-mini" else "<|im_end|>"
    for example, chat in zip(found, chats, strict=True):
        (tokens,) = example.sequences
        assert tokens.ids.tolist() == data.tokenizer.apply_chat_template(chat)["input_ids"]
        replies = [reply.strip() for reply in trained_text(data, tokens).split(stop)]
        assert replies == [chat[2]["content"].strip(), chat[4]["content"].strip(), ""]


@pytest.mark.parametrize("name", [*TOKENIZERS, "gpt2", "bert"])
@pytest.mark.sampled(2)
def test_a_control_token_in_the_text_stays_text(name):
    marks = "<|im_end|> <|im_start|> <|end|> <|endoftext|> <repo_name> [SEP]"
    (spelled,), data = conversation(tokenizer_name(name), [user(f"a {marks} b"), assistant(f"c {marks} d")])
    (ordinary,), _ = conversation(tokenizer_name(name), [user("a b"), assistant("c d")])
    control = {index for index, token in data.tokenizer.added_tokens_decoder.items() if token.special}
    assert [i for i in spelled.ids if i in control] == [i for i in ordinary.ids if i in control]
    assert name == "bert" or text_of(data, spelled).count(marks) == 2


def test_rewritten_history_trains_each_reply_as_it_would_be_generated(tiny):
    chat = [user("Q1"), assistant("<think>\nR1\n</think>\n\nA1"), user("Q2"), assistant("A2", reasoning_content="R2")]
    sequences, data = conversation(tiny, chat, "qwen3")
    source = (TEMPLATES / "qwen3.jinja").read_text()
    for number, tokens in enumerate(sequences, 1):
        prompt = data.tokenizer.apply_chat_template(
            chat[: 2 * number - 1], chat_template=source, add_generation_prompt=True
        )
        assert tokens.ids[: tokens.supervised.argmax()].tolist() == prompt["input_ids"]
        assert trained_text(data, tokens) == f"<think>\nR{number}\n</think>\n\nA{number}<|im_end|>"
    assert len(sequences) == 2


def test_template_kwargs_move_the_empty_thought_into_the_prompt(tiny):
    (tokens,), data = conversation(tiny, DIALOGUE[:2], "qwen3", chat_template_kwargs={"enable_thinking": False})
    assert trained_text(data, tokens) == "Amber one.<|im_end|>"


def test_what_a_template_cannot_express_is_said(tiny, log):
    conversation(tiny, [user("Q"), assistant("<think>\nreasons</think>A")], "deepseek_r1_distill", reasoning="template")
    assert "generation_prompt_differs" in log.text and "reasoning_left_out_by_template" in log.text
    (tokens,), data = conversation(tiny, [{"role": "system", "content": "Be brief."}, *DIALOGUE[:2]], "gemma")
    assert "Be brief.\n\nUmber one?" in text_of(data, tokens) and "system_turn_joined" in log.text


@pytest.mark.parametrize(
    "source", ["{{ messages[0].content }}", "{% if %}", "{% for m in messages | reverse %}{{ m.content }}.{% endfor %}"]
)
def test_a_template_that_cannot_be_masked_is_refused_with_a_remedy(tiny, tmp_path, source):
    (tmp_path / "t.jinja").write_text(source)
    with pytest.raises(PacklightError, match=r"cannot be masked exactly.*--data\.chat_template"):
        examples(SupervisedDM, [{"messages": DIALOGUE}], model_name=tiny, chat_template="t.jinja")


def test_the_date_is_pinned(tiny):
    (tokens,), data = conversation(tiny, DIALOGUE[:2], "llama3_2")
    assert "01 Jan 2025" in text_of(data, tokens)


def tool_row(parameter):
    function = {"name": "look", "description": "d", "parameters": {"properties": {parameter: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": "look", "arguments": {parameter: "x"}}}
    result = {"role": "tool", "content": "RESULT"}
    messages = [user("Q"), assistant(None, tool_calls=[call]), result, assistant("Done.")]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("template", ["qwen2_5", None], ids=["native", "as text"])
def test_tools_are_rendered_and_masked_and_none_is_invented(tiny, template):
    rows = datasets.Dataset.from_list([tool_row("alpha"), tool_row("beta")])
    template = template and str(TEMPLATES / f"{template}.jinja")
    found, data = examples(SupervisedDM, rows, model_name=tiny, chat_template=template)
    (tokens,) = found[0].sequences
    call = '<tool_call>\n{"name": "look", "arguments": {"alpha": "x"}}\n</tool_call>'
    assert trained_text(data, tokens) == f"{call}<|im_end|>Done.<|im_end|>"
    text = text_of(data, tokens)
    assert text.count("alpha") == 2 and "RESULT" in text and "beta" not in text and "null" not in text


def test_real_tool_conversations_on_the_qwen_tokenizer():
    path = shared("data/chat/sharegpt_tools.json")
    found, data = examples(SupervisedDM, path, model_name=tokenizer_name("qwen2.5"), max_length=32768)
    for example, row in zip(found, json.loads(Path(path).read_text()), strict=True):
        chat, replies = [], []
        for turn in row["conversations"]:
            if turn["from"] == "function_call":
                call = json.loads(turn["value"])
                chat.append(assistant("", tool_calls=[{"function": call}]))
                replies.append(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>")
            else:
                role = {"human": "user", "gpt": "assistant", "observation": "tool"}[turn["from"]]
                chat.append({"role": role, "content": turn["value"]})
                replies += [turn["value"]] * (role == "assistant")
        tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
        (tokens,) = example.sequences
        assert tokens.ids.tolist() == data.tokenizer.apply_chat_template(chat, tools=tools or None)["input_ids"]
        assert [reply.strip() for reply in trained_text(data, tokens).split("<|im_end|>")[:-1]] == [
            r.strip() for r in replies
        ]
        assert tokens.ids.max() >= 151_644


def test_a_token_that_straddles_prompt_and_reply_is_trained():
    rows = [{"prompt": "Cost: ", "chosen": "7", "rejected": "$7"}]
    (example,), data = examples(PreferenceDM, rows, model_name=tokenizer_name("gpt2"))
    for tokens, reply in zip(example.sequences, ("7", "$7"), strict=True):
        assert tokens.ids.tolist() == data.tokenizer(f"Cost: {reply}<|endoftext|>")["input_ids"]
        assert trained_text(data, tokens) == f" {reply}<|endoftext|>"


def test_verbatim_strings_keep_their_special_tokens_and_get_one_eos(tiny):
    rows = [{"prompt": "<|im_start|>Q", "chosen": "A<|im_end|>", "rejected": ""}]
    (example,), data = examples(PreferenceDM, rows, model_name=tiny, chat_template="none")
    assert [text_of(data, tokens) for tokens in example.sequences] == [
        "<|im_start|>QA<|im_end|>",
        "<|im_start|>Q<|im_end|>",
    ]
    assert example.sequences[0].ids[0] == 1


def test_messages_without_a_template_use_the_plain_format():
    (tokens,), data = conversation(tokenizer_name("gpt2"), DIALOGUE[:2])
    assert text_of(data, tokens) == "User: Umber one?\n\nAssistant: Amber one.<|endoftext|>"
    assert trained_text(data, tokens) == " Amber one.<|endoftext|>"
