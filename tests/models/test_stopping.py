"""A model that has been trained ends its replies, whatever it started from."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules import SupervisedDM
from tasks import SFT
from tests.cli.flags import LAST, RUN
from tests.helpers import assistant, examples, fit, pairs, read_jsonl, save_tiny, trained_text, user, write_jsonl

ROWS = [{"prompt": row["prompt"], "completion": "red"} for row in pairs(8)]
IN_PLAIN_TEXT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} [END]\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def replies(cli, name, *flags):
    path = write_jsonl("rows.jsonl", ROWS)
    cli(
        "fit",
        "--data=SupervisedDM",
        f"--data.model_name={name}",
        f"--data.train_data={path}",
        "--model.lr=2e-2",
        "--trainer.max_steps=40",
        *flags,
        *RUN,
        "--overwrite",
    )
    cli("generate", *LAST, f"--data.predict_data={path}", "--max_new_tokens=12")
    return {(line["completions"][0].strip(), line["unfinished"][0]) for line in read_jsonl("samples.jsonl")}


@pytest.fixture
def unlearned(tokenizer):
    """The stop token's row is that of another token, which wins every tie."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny("twins", tokenizer))
    model.lm_head.weight.data[2] = model.lm_head.weight.data[1]
    model.save_pretrained("twins")
    return "twins"


def test_lora_trains_the_row_of_a_stop_token_that_was_never_learned(cli, unlearned):
    assert replies(cli, unlearned, "--model.lora_rank=8") == {("red", False)}
    cli("export", *LAST, "--output=adapter", "--adapter=true")
    cli("generate", "--data.model_name=adapter", "--data.predict_data=rows.jsonl", "--output=again.jsonl")
    merged, trained = (
        [line["completion_ids"] for line in read_jsonl(name)] for name in ("again.jsonl", "samples.jsonl")
    )
    assert merged == trained
    again = ["--model.init_from=run/last.ckpt", "--model.lora_rank=8", "--trainer.default_root_dir=more"]
    cli("fit", "--data=SupervisedDM", "--data.train_data=rows.jsonl", *again)
    assert torch.load("more/last.ckpt")["packlight"]["weights"]["tokens"] == {"<|im_end|>": 2}
    with pytest.warns(UserWarning, match="may never end"):
        assert all(
            unfinished
            for _, unfinished in replies(cli, unlearned, "--model.lora_rank=8", "--model.train_stop_token=false")
        )


def test_a_stop_token_that_the_model_knows_stays_frozen(tiny):
    watch = fit(SFT(lora_rank=2), SupervisedDM(tiny, ROWS))
    assert all("lora" in name for name in watch.gradients)


def test_a_turn_that_ends_in_plain_text_gets_eos(cli, tiny):
    chat = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}]
    for template, end in (
        (IN_PLAIN_TEXT, ""),
        (IN_PLAIN_TEXT + "{{ '' if add_generation_prompt else eos_token }}", "\n"),
    ):
        (example,), data = examples(SupervisedDM, chat, model_name=tiny, chat_template=template)
        assert [trained_text(data, t) for t in example.sequences] == [
            f" {reply} [END]{end}<|im_end|>" for reply in "bd"
        ]
    assert replies(cli, tiny, f"--data.chat_template={IN_PLAIN_TEXT}") == {("red", False)}
