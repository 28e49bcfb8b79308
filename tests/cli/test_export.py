"""An exported folder, loaded by stock transformers, gives the scores that `predict` gives."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.cli.flags import LAST, RUN, task_flags
from tests.helpers import (
    TEMPLATES,
    assistant,
    metric,
    pair_flags,
    pairs,
    read_jsonl,
    save_tiny,
    tokenizer_name,
    user,
    write_jsonl,
)
from tests.tasks_table import TASKS


def exported(cli, task, name, *flags, rows=None):
    """The predictions and, for each row, the sequences that `inspect` shows."""
    path = write_jsonl("rows.jsonl", rows or TASKS[task][2]()[:6])
    files = [f"--data.train_data={path}", f"--data.predict_data={path}"]
    cli("fit", *task_flags(task, name), *files, "--model.lr=1e-2", *flags, *RUN)
    cli("predict", *LAST)
    cli("export", *LAST, "--output", "out")
    shown = json.loads(cli("inspect", *LAST, "--json", "--show", 6))["splits"]["predict"]["shown"]
    return zip(read_jsonl("predictions.jsonl"), (example["sequences"][0] for example in shown), strict=True)


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.sampled(1)
def test_a_policy(cli, tiny, lora):
    lines = exported(cli, "dpo", tiny, "--model.lora_rank", lora)
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert not torch.equal(
        *(m.model.layers[0].mlp.up_proj.weight for m in (model, AutoModelForCausalLM.from_pretrained(tiny)))
    )
    for line, _ in lines:
        start = len(tokenizer.apply_chat_template([user(line["prompt"])], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(
            tokenizer.apply_chat_template([user(line["prompt"]), assistant(line["chosen"])])["input_ids"][:-1]
        )
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
        assert line["chosen_logprob"] == pytest.approx(logprobs[start - 1 :].sum().item(), rel=1e-4)
    assert "not empty" in cli("export", *LAST, "--output", "out", fails=True)


@pytest.mark.parametrize("case", ["lora", "ends in eos", "no stop token", "kwargs", "gpt2", "bert", "phi-3-mini"])
@pytest.mark.sampled(2)
def test_a_reward_model_fed_by_apply_chat_template(cli, tiny, encoder, case):
    name = {"bert": encoder}.get(case, tiny)
    if case in ("gpt2", "phi-3-mini"):
        name = save_tiny(
            "model", AutoTokenizer.from_pretrained(tokenizer_name(case)), "gpt2" if case == "gpt2" else "phi3"
        )
    flags = {
        "lora": ["--model.lora_rank", 4],
        "gpt2": ["--model.lora_rank", 4],
        "bert": ["--model.lora_rank", 4],
        "ends in eos": ["--data.chat_template", TEMPLATES / "phi3.jinja"],
        "no stop token": ["--data.chat_template", TEMPLATES / "glm4moe.jinja"],
        "kwargs": [
            "--data.chat_template",
            TEMPLATES / "llama3_1.jinja",
            "--data.chat_template_kwargs",
            "{date_string: x}",
        ],
    }.get(case, [])
    rows = [{k: [user(row["prompt"]), assistant(row[k])] for k in ("chosen", "rejected")} for row in pairs(6)]
    lines = [line for line, _ in exported(cli, "reward", name, *flags, rows=rows)]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    inputs = tokenizer.apply_chat_template([line["chosen"] for line in lines], padding=True, return_tensors="pt")
    assert model(**inputs).logits[:, 0].tolist() == pytest.approx([line["chosen_reward"] for line in lines], abs=1e-4)


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
@pytest.mark.sampled(1)
def test_a_judge(cli, tiny, encoder, kind):
    lines = exported(cli, "arena", tiny if kind == "decoder" else encoder)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert model.config.id2label == {0: "model_a", 1: "model_b", 2: "tie"}
    for line, _ in lines:
        text = (
            f"Compare the two responses.\n\nPrompt:\n{line['prompt']}\n\nResponse A:\n{line['response_a']}"
            f"\n\nResponse B:\n{line['response_b']}\n\nWhich is better: A, B or tie?"
        )
        probabilities = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0)
        assert line["probabilities"] == pytest.approx(probabilities.tolist(), abs=1e-4)


@pytest.mark.parametrize("flags", [[], ["--model.objective", "classes"], ["--model.pooling", "mean"]], ids=str)
@pytest.mark.sampled(1)
def test_a_critic(cli, tiny, flags):
    lines = exported(cli, "critic", tiny, *flags)
    model = AutoModelForSequenceClassification.from_pretrained("out")
    for line, sequence in lines:
        ids = torch.tensor([sequence["input_ids"]])
        if model.config.critic_pooling == "mean":
            outputs = model.score(
                model.base_model(ids).last_hidden_state[0, torch.tensor(sequence["supervised"]).bool()].mean(0)
            )
        else:
            outputs = model(ids).logits[0]
        expected = float(model.config.id2label[outputs.argmax().item()]) if "classes" in flags else outputs.item()
        assert line["predicted_rating"] == pytest.approx(expected, abs=1e-4)


def test_a_process_reward_model(cli, tiny):
    lines = exported(cli, "process", tiny)
    model = AutoModelForCausalLM.from_pretrained("out")
    for line, sequence in lines:
        logits = model(torch.tensor([sequence["input_ids"]])).logits[0, torch.tensor(sequence["supervised"]).bool()]
        assert line["step_scores"] == pytest.approx(
            logits[:, model.config.reward_token_ids].softmax(1)[:, 0].tolist(), abs=1e-4
        )


def test_an_exported_sft_model_starts_dpo(cli, tiny):
    assert all("generation" in line for line, _ in exported(cli, "supervised", tiny, "--model.lora_rank", 2))
    cli("fit", "--data", "PreferenceDM", "--data.model_name", "out", "--trainer.default_root_dir", "dpo")
    assert metric("dpo", "train/loss")[0] == pytest.approx(0.6931, abs=1e-4)


def test_scores_from_a_head_that_was_never_trained_serve_only_as_a_baseline(cli, tiny):
    assert "no trained head of size 1" in cli("predict", *task_flags("reward", tiny), fails=True)
    assert not Path("predictions.jsonl").exists()
    with pytest.warns(UserWarning, match="no trained head of size 1"):
        cli("validate", *task_flags("reward", tiny))


@pytest.mark.parametrize(
    "flag, held",
    [("--model=DPO", ""), ("--model=RewardModel", "whole modules"), ("--data.special_tokens=[<a>]", "token rows")],
)
@pytest.mark.sampled(1)
def test_an_adapter_that_vllm_refuses_says_so_and_names_the_merged_export(cli, shallow, log, flag, held):
    cli("fit", *pair_flags(shallow, 2), flag, "--model.lora_rank=2", "--trainer.default_root_dir=run")
    cli("export", "--ckpt_path=run/last.ckpt", "--output=adapter", "--adapter=true")
    for text in (log.text, Path("adapter/README.md").read_text()):
        assert ("vLLM refuses" in text) == ("without --adapter" in text) == bool(held) and held in text
