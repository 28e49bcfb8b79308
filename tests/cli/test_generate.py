"""The `generate` command, and `predict` on groups."""

import json
import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from datamodules import Example, GroupDM, PreferenceDM, Row, SupervisedDM
from packlight.model_view import ModelView
from tasks.backbone.sampling import Sampling, generate
from tests.cli.flags import LAST, RUN
from tests.families import FAMILIES
from tests.helpers import (
    assistant,
    examples,
    groups,
    pairs,
    read_jsonl,
    rollouts,
    save_classifier,
    save_tiny,
    shared,
    stock_logprobs,
    text_of,
    user,
    write_jsonl,
)

RANDOM = ("--samples=3", "--temperature=1", "--seed_everything=0")
PROMPTS = [{"prompt": row["prompt"]} for row in pairs(5)]


def sampled(cli, name, rows, *flags, data="PreferenceDM"):
    path = write_jsonl("prompts.jsonl", rows)
    cli(
        "generate", "--data", data, "--data.model_name", name, "--data.predict_data", path, "--max_new_tokens=6", *flags
    )
    return read_jsonl("samples.jsonl")


def prompt_batch(name, rows):
    return next(iter(SupervisedDM(name, predict_data=rows).predict_dataloader()))


def test_at_temperature_0_it_is_stock_greedy_decoding(cli, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(save_tiny("model", tokenizer))
    model.lm_head.weight.data[tokenizer.eos_token_id] *= 2.2  # Some replies then end before the limit.
    model.save_pretrained("model")
    rows = [{"prompt": row["prompt"]} for row in pairs(16)]
    lines = sampled(cli, "model", rows, "--samples=2", "--temperature=0", "--max_new_tokens=12")
    for number, (line, row) in enumerate(zip(lines, rows, strict=True)):
        inputs = tokenizer.apply_chat_template([user(row["prompt"])], add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :].tolist()
        is_open = ids[-1] != tokenizer.eos_token_id
        text = tokenizer.decode(ids if is_open else ids[:-1])
        expected = {**row, "row": number, "completions": [text] * 2, "unfinished": [is_open] * 2, "temperature": 0}
        expected |= {"prompt_ids": inputs["input_ids"][0].tolist(), "completion_ids": [ids] * 2}
        assert line.pop("completion_logprobs") and line == expected
    assert {line["unfinished"][0] for line in lines} == {True, False}


def test_a_sample_depends_only_on_the_seed_the_row_and_its_number(cli, tiny):
    lines = sampled(cli, tiny, PROMPTS, *RANDOM, "--top_p=0.9")
    assert len({text for line in lines for text in line["completions"]}) == 15
    for again, line in zip(
        sampled(cli, tiny, PROMPTS, *RANDOM, "--top_p=0.9", "--data.batch_size=2"), lines, strict=True
    ):
        torch.testing.assert_close(again.pop("completion_logprobs"), line.pop("completion_logprobs"), rtol=0, atol=1e-4)
        assert again == line
    fewer = sampled(cli, tiny, PROMPTS[:2], *RANDOM, "--top_p=0.9", "--samples=1")
    assert [line["completions"] for line in fewer] == [line["completions"][:1] for line in lines[:2]]


def test_samples_follow_the_models_distribution_at_the_temperature_within_top_p(tiny):
    model, batch = AutoModelForCausalLM.from_pretrained(tiny), prompt_batch(tiny, PROMPTS[:1])
    probabilities, order = (model(batch["input_ids"]).logits[0, -1] / 0.15).softmax(0).sort(descending=True)
    kept = probabilities[probabilities.cumsum(0) - probabilities < 0.6]
    config = GenerationConfig(max_new_tokens=1, pad_token_id=0)
    counts = Counter(generate(ModelView(model), batch, config, Sampling(3000, 0.15, 0.6))[0][:, 0].tolist())
    assert 2 < len(kept) < 60 and counts.keys() == set(order[: len(kept)].tolist())
    for token, share in zip(order.tolist(), (kept / kept.sum()).tolist(), strict=False):
        assert abs(counts[token] - 3000 * share) < 4.5 * math.sqrt(3000 * share)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "lfm2", "qwen3_5_text", "mamba", "bloom"])
def test_a_prompt_is_computed_once_for_all_its_samples(tokenizer, family):
    name = save_tiny("model", tokenizer, family, **FAMILIES[family][1])
    model, batch = AutoModelForCausalLM.from_pretrained(name), prompt_batch(name, PROMPTS[:2])
    shapes, logits = [], []
    config = GenerationConfig(max_new_tokens=5, pad_token_id=0, use_cache=True)
    generate(ModelView(model), batch, config, Sampling())  # The proof runs here.
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: shapes.append(inputs[0].shape))
    model.register_forward_hook(lambda module, inputs, output: logits.append(output.logits[:, -1].detach()))
    got, _ = generate(ModelView(model), batch, config, Sampling(3, 2.0))
    assert sum(height for height, width in shapes if width > 1) == 2
    config.use_cache = False
    assert (
        torch.equal(got, generate(ModelView(model), batch, config, Sampling(3, 2.0))[0]) and len(got.unique(dim=0)) == 6
    )
    assert len(logits) == 10 and torch.allclose(logits[4], logits[9], atol=1e-4)


DIALOGUE = [user("Hi"), assistant("Hello"), user("Pet?")]
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    "data, row, prompt",
    [
        ("PreferenceDM", {"chosen": [*DIALOGUE, assistant("a")], "rejected": [*DIALOGUE, assistant("b")]}, DIALOGUE),
        (
            "NashPreferenceDM",
            {"prompt": "Pet?", "history": [["Hi", "Hello"]], "system": "Be brief."},
            [SYSTEM, *DIALOGUE],
        ),
        ("GroupDM", {"prompt": "Pet?", "completions": ["a", "b"], "scores": [1, 0], "unfinished": [0, 0]}, "Pet?"),
        ("GroupDM", {"messages": [*DIALOGUE, assistant("a"), user("Bye")], "reward": 1}, DIALOGUE[:1]),
        ("FeedbackDM", {"messages": [*DIALOGUE, assistant("a")], "label": True}, DIALOGUE),
        ("SupervisedDM", {"instruction": "Name a", "input": "pet"}, "Name a\n\npet"),
        ("GSM8KDM", {"question": "Pet?"}, "Pet?"),
    ],
)
def test_any_tasks_rows_give_a_group_file_with_the_prompt_that_was_answered(cli, shallow, data, row, prompt):
    (line,) = sampled(cli, shallow, [row], *RANDOM, data=data)
    assert (
        line["prompt"] == prompt and len(line["completions"]) == 3 and not line.keys() & {"scores", "reward", "rewards"}
    )
    assert all(value in (line.get(name), line.get(f"input_{name}")) for name, value in row.items())
    (group,), again = examples(GroupDM, [{**line, "rewards": [0, 1, 2]}], model_name=shallow)
    opening = again.tokenizer.apply_chat_template(
        [user(prompt)] if isinstance(prompt, str) else prompt, add_generation_prompt=True, tokenize=False
    )
    assert [text_of(again, tokens) for tokens in group.sequences] == [opening + text for text in line["completions"]]


class Shouting(PreferenceDM.dataset_class):
    def examples(self, row):
        return [Example(self.text.replies(row.text("prompt").upper(), [row.text("chosen"), row.text("rejected")]))]


class ShoutingDM(PreferenceDM):
    dataset_class = Shouting


def test_a_subclass_is_asked_the_prompt_that_it_trains_on(cli, shallow):
    (line,) = sampled(cli, shallow, pairs(1), data="tests.cli.test_generate.ShoutingDM")
    assert line["prompt"] == line["input_prompt"].upper() != line["input_prompt"]


def test_token_ids_are_answered_as_they_are(cli, shallow, tokenizer):
    rows = [{"prompt_ids": [70, 80]}, {"input_ids": [70, 80, 90], "labels": [-100, -100, 90]}, {"ids": [70, 80]}]
    ids = AutoModelForCausalLM.from_pretrained(shallow).generate(torch.tensor([[70, 80]]), max_new_tokens=6)
    for line in sampled(cli, shallow, rows, data="PretokenizedDM"):
        assert [line["prompt"], *line["completions"]] == [tokenizer.decode(ids[0, :2]), tokenizer.decode(ids[0, 2:])]


def test_gsm8k_answers_give_rewards(cli, shallow, monkeypatch):
    texts = iter(["It is 4.", "#### 5", "four"])
    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.decode", lambda *_, **__: next(texts))
    (line,) = sampled(cli, shallow, [{"question": "2 + 2?", "answer": "#### 4"}], *RANDOM, data="GSM8KDM")
    assert line["rewards"] == [1, 0, 0]


def test_a_checkpoint_answers_another_tasks_prompts_with_the_commands_seed(cli, shallow):
    cli("fit", "--data=GroupDM", "--data.model_name", shallow, "--model.lr=1e-2", *RUN)
    cli("export", *LAST, "--output=out")
    rows = [{"question": "2 + 2?"}]
    first, second = (
        sampled(cli, shallow, rows, *RANDOM, *LAST, f"--seed_everything={s}", data="GSM8KDM") for s in (0, 1)
    )
    assert second != first == sampled(cli, "out", rows, *RANDOM, data="GSM8KDM")
    assert first != sampled(cli, shallow, rows, *RANDOM, data="GSM8KDM")


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--data=PreferenceDM", "--model=RewardModel"], "needs a language model"),
        (["--data=ProcessRewardDM"], "are not prompts for a language model"),
        (["--data=GSM8KDM", "--top_p=0"], "top_p is 0"),
        (["--data=GSM8KDM", "--data.train_data=a.jsonl"], "no predict data"),
    ],
)
def test_generate_says_what_it_needs(cli, shallow, flags, message):
    assert message in cli("generate", *flags, "--data.model_name", shallow, fails=True)


def predicted(cli, name, rows, *flags):
    path = write_jsonl("rows.jsonl", rows)
    cli("predict", "--data=GroupDM", "--data.model_name", name, "--data.predict_data", path, *flags)
    return read_jsonl("predictions.jsonl")


@pytest.mark.parametrize("model", ["DPO", "SFT"])
def test_predict_gives_each_answer_its_log_prob_and_marks_the_best(cli, tiny, model):
    rows = [*groups(3), {"prompt": "one", "completions": ["a"], "scores": [0]}]
    stock, (found, _) = AutoModelForCausalLM.from_pretrained(tiny), examples(GroupDM, rows, "predict", model_name=tiny)
    expected = {e.prompt: [stock_logprobs(stock, tokens).sum().item() for tokens in e.sequences] for e in found}
    for line, row in zip(predicted(cli, tiny, rows, "--model", model), rows, strict=True):
        own = expected[row["prompt"]]
        assert line["logprobs"] == pytest.approx(own, rel=1e-5) and line["best"] == own.index(max(own))
        assert line["input_scores"] == row["scores"] and "scores" not in line

    singles, seen = [{"prompt": "broken"}, *rollouts(rows)], Counter()
    skipped, *lines = predicted(cli, tiny, singles, "--model", model, "--data.bad_rows=skip", "--data.max_group_size=2")
    assert "no answers" in skipped["skipped"]
    for number, (line, row) in enumerate(zip(lines, singles[1:], strict=True), 1):
        own = expected[row["prompt"]]
        mine, seen[row["prompt"]] = own[seen[row["prompt"]]], seen[row["prompt"]] + 1
        assert line.pop("logprob") == pytest.approx(mine, rel=1e-5) and line.pop("best") is (mine == max(own))
        assert line == {
            "prompt": row["prompt"],
            "completion": row["completion"],
            "input_reward": row["reward"],
            "row": number,
        }


@pytest.mark.parametrize("shape", ["lists", "nested", "nested in a cell", "answers", "mapped"])
def test_a_reward_models_output_is_a_training_file_with_its_own_scores(cli, shallow, shape):
    rows = groups(3)
    nested = [[{"text": a, "rank": s} for a, s in zip(r["completions"], r["scores"], strict=True)] for r in rows]
    rows = {
        "lists": rows,
        "nested": [{"prompt": str(at), "completions": own} for at, own in enumerate(nested)],
        "nested in a cell": [{"prompt": str(at), "completions": json.dumps(own)} for at, own in enumerate(nested)],
        "answers": rollouts(rows),
        "mapped": [{"marks": row.pop("scores"), **row} for row in groups(3)],
    }[shape]
    lines = predicted(
        cli, save_classifier("scorer", shallow), rows, *["--data.columns={scores: marks}"] * (shape == "mapped")
    )
    rewards = [reward for line in lines for reward in line.get("rewards") or [line["reward"]]]
    columns = {"scores": "marks"} if shape == "mapped" else None
    found, _ = examples(GroupDM, "predictions.jsonl", model_name=shallow, columns=columns)
    assert sorted(score for example in found for score in example.values["score"].tolist()) == sorted(rewards)
    assert "input_" in json.dumps(lines[0]) and "marks" not in lines[0]


@pytest.mark.parametrize(
    "file, models, flags, lines",
    [
        ("groups/qa_feedback.jsonl", ["RewardModel", "INPO"], [], 400),
        ("groups/gsm8k_rollouts.jsonl", ["GRPO", "SFT"], [], 1600),
        ("groups/tau_airline.jsonl", ["DPO"], ["--data.columns={messages: traj}", "--data.group_by=task_id"], 176),
        ("feedback/thumbs.json", ["KTO", "SFT"], [], 300),
    ],
    ids=["ranked", "rollouts", "agents", "thumbs"],
)
@pytest.mark.sampled(1)
def test_the_real_files_train_predict_and_export(cli, shallow, file, models, flags, lines):
    data = ["--data", "FeedbackDM" if "thumbs" in file else "GroupDM", "--data.model_name", shallow, *flags]
    path = shared(f"data/{file}")
    data += ["--data.max_length=512", "--data.train_data", path, "--data.predict_data", path]
    for model in models:
        cli(
            "fit",
            *data,
            "--model",
            model,
            "--trainer.max_steps=1",
            "--trainer.limit_val_batches=0",
            *RUN,
            "--overwrite",
        )
        cli("export", *LAST, "--output", model)
    cli("predict", *LAST)
    assert ["skipped" in line for line in read_jsonl("predictions.jsonl")] == [False] * lines


class RelayingPairs(PreferenceDM.dataset_class):
    def examples(self, row):
        return super().examples(row)


class RelayingDM(PreferenceDM):
    dataset_class = RelayingPairs


def test_a_dataset_that_calls_its_parents_examples_gets_the_same_prompts(cli, shallow):
    assert sampled(cli, shallow, pairs(2), data=f"{__name__}.RelayingDM") == sampled(cli, shallow, pairs(2))


class Polite(PreferenceDM.dataset_class):
    def examples(self, row):
        return super().examples(Row(json.dumps(row.cells | {"prompt": f"Please: {row.text('prompt')}"})))


class PoliteDM(PreferenceDM):
    dataset_class = Polite


def test_a_subclass_that_rewrites_the_row_for_its_parent_gets_that_prompt_even_with_no_replies(cli, shallow):
    lines = sampled(cli, shallow, [PROMPTS[0], pairs(2)[1]], data=f"{__name__}.PoliteDM")
    assert [line["prompt"] for line in lines] == [f"Please: {row['prompt']}" for row in pairs(2)]


def test_a_subclass_whose_wording_cannot_be_had_is_not_given_its_parents_prompt(cli, shallow):
    flags = [f"--data={__name__}.ShoutingDM", f"--data.predict_data={write_jsonl('rows.jsonl', PROMPTS)}"]
    assert "field 'chosen'" in cli("generate", *flags, f"--data.model_name={shallow}", fails=True)
