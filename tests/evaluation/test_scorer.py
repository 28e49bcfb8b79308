"""`Scorer` gives the numbers of `predict`, and those of stock transformers, from Python."""

import copy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.integrations import deepspeed

from datamodules import PacklightError
from packlight.attribute_patches import replaced
from tasks import Scorer
from tests.backbone.trainers import build
from tests.helpers import groups, pairs, perturb, read_jsonl, rollouts, sample, write_jsonl

RUNS = {
    "reward": (["--data=PreferenceDM", "--model=RewardModel", "--data.defaults={system: Be kind.}"], lambda: pairs(6)),
    "group": (["--data=GroupDM", "--model=RewardModel"], lambda: rollouts(groups(4))),
    "judge": (["--data=ArenaDM", "--data.swap=true"], lambda: sample("arena")[:6]),
    "critic": (["--data=CriticDM", "--model.objective=classes", "--model.pooling=mean"], lambda: sample("critic")[:6]),
    "process": (["--data=ProcessRewardDM"], lambda: sample("process_reward")[:6]),
    "rating": (["--data=RatingDM", "--data.chat_template=chatml"], lambda: sample("rating")[:6]),
}
PROMPTS, ANSWERS = ["Name a colour.", "Name a colour.", "Count."], ["Red is one.", "No", "One\ntwo three"]


def train(cli, model, task, *flags, folder="run"):
    options, rows = RUNS[task]
    common = [f"--data.model_name={model}", f"--data.train_data={write_jsonl('rows.jsonl', rows())}", "--model.lr=0.01"]
    cli("fit", *options, *common, "--data.val_fraction=0", f"--trainer.default_root_dir={folder}", *flags)
    return folder


def roughly(value):
    if isinstance(value, dict | list):
        return {k: roughly(v) for k, v in value.items()} if isinstance(value, dict) else list(map(roughly, value))
    return pytest.approx(value, abs=2e-4) if isinstance(value, float) else value


def classifier(model, labels=1, **config):
    torch.manual_seed(0)
    stock = AutoModelForSequenceClassification.from_pretrained(model, num_labels=labels, **config).eval()
    for part in (stock, tokenizer := AutoTokenizer.from_pretrained(model)):
        part.save_pretrained("stock")
    return stock, tokenizer


def turns(prompt, answer=None):
    return [{"role": "user", "content": prompt}, *[{"role": "assistant", "content": answer}] * (answer is not None)]


@pytest.mark.parametrize("task", RUNS)
@pytest.mark.sampled(1)
def test_predict_gives_the_commands_lines_from_a_folder_a_checkpoint_an_export_and_an_adapter(cli, shallow, task):
    train(cli, shallow, task, "--model.lora_rank=2")
    cli("predict", "--ckpt_path=run", "--data.predict_data=rows.jsonl", "--output=lines.jsonl")
    cli("export", "--ckpt_path=run", "--output=export")
    cli("export", "--ckpt_path=run", "--output=adapter", "--adapter=true")
    for name in ("run", Path("run/last.ckpt"), "export", "adapter"):
        assert Scorer(name).predict(read_jsonl("rows.jsonl")) == roughly(read_jsonl("lines.jsonl")), name


@pytest.mark.parametrize(
    "task, row, score",
    [
        ("reward", lambda p, a: {"prompt": p, "chosen": a, "rejected": "x"}, lambda line: line["chosen_reward"]),
        ("group", lambda p, a: {"prompt": p, "completions": [a, "x"]}, lambda line: line["rewards"][0]),
        ("critic", lambda p, a: {"prompt": p, "continuation": a}, lambda line: line["predicted_rating"]),
        ("process", lambda p, a: {"prompt": p, "completions": a.split("\n")}, lambda line: min(line["step_scores"])),
        ("rating", lambda p, a: {"prompt": p, "response": a}, lambda line: sum(line["predicted_ratings"].values()) / 2),
    ],
)
@pytest.mark.sampled(2)
def test_a_call_gives_each_answers_score_for_texts_and_for_messages(cli, shallow, task, row, score):
    scorer = Scorer(train(cli, shallow, task))
    rows = write_jsonl("new.jsonl", map(row, PROMPTS, ANSWERS))
    cli("predict", "--ckpt_path=run", f"--data.predict_data={rows}", "--output=lines.jsonl")
    expected = roughly(list(map(score, read_jsonl("lines.jsonl"))))
    assert scorer(PROMPTS, ANSWERS, completion_ids=[], trainer_state=None) == expected and scorer([], []) == []
    as_messages = scorer(list(map(turns, PROMPTS)), [turns("", answer)[1:] for answer in ANSWERS])
    assert as_messages == (scorer([f"{prompt}\n" for prompt in PROMPTS], ANSWERS) if task == "critic" else expected)
    assert all(isinstance(found, float) != (task == "process") for found in scorer(PROMPTS[:2], ["", " "]))


def test_a_runs_columns_and_filters_hold_for_predict_and_not_for_a_call(cli, shallow):
    rows = [{"q": f"Q{n // 2}", "text": f"A{n}", "score": n % 2, "id": n // 2, "kind": "a"} for n in range(6)]
    flags = ["--data.columns={prompt: q, completion: text}", "--data.where={kind: a}", "--data.group_by=id"]
    scorer = Scorer(train(cli, shallow, "group", *flags, f"--data.train_data={write_jsonl('own.jsonl', rows)}"))
    given = [*rows[:2], rows[2] | {"kind": "b"}]
    lines = scorer.predict(given)
    assert lines == scorer.predict(datasets.Dataset.from_list(given)) == scorer.predict(pd.DataFrame(given))
    assert [line["reward"] for line in lines[:2]] == roughly(scorer(["Q0"] * 2, ["A0", "A1"])) and "skipped" in lines[2]


def test_a_stock_classifier_gives_its_own_logits(tiny):
    stock, tokenizer = classifier(tiny)
    texts = [
        tokenizer.apply_chat_template(turns(*pair), return_tensors="pt") for pair in zip(PROMPTS, ANSWERS, strict=True)
    ]
    assert Scorer("stock")(PROMPTS, ANSWERS) == roughly([stock(**text).logits.item() for text in texts])


def test_so_does_one_whose_template_ends_in_its_pad_token(cli, tiny):
    stock, tokenizer = classifier(tiny)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    tokenizer.chat_template += "{{ 'assistant:' if add_generation_prompt }}"
    tokenizer.save_pretrained("stock")
    texts = [
        tokenizer.apply_chat_template(turns(*pair), return_tensors="pt") for pair in zip(PROMPTS, ANSWERS, strict=True)
    ]
    assert texts[0]["input_ids"][0, -1] == stock.config.pad_token_id
    assert Scorer("stock")(PROMPTS, ANSWERS) == roughly([stock(**text).logits.item() for text in texts])


def test_a_sample_that_looks_like_messages_is_scored_as_text(tiny):
    stock, tokenizer = classifier(tiny)
    answers = [
        '[{"role": "assistant", "content": "x"}]',
        "[{'role': 'user', 'content': 'hel",
        "Human: a\n\nAssistant: b",
    ]
    texts = [tokenizer.apply_chat_template(turns("Hi", answer), return_tensors="pt") for answer in answers]
    assert copy.deepcopy(Scorer("stock"))(["Hi"] * 3, answers) == roughly(
        [stock(**text).logits.item() for text in texts]
    )


def test_an_adapter_from_elsewhere_brings_the_size_of_its_head(tiny):
    base = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=3)
    perturb(model := get_peft_model(base, LoraConfig(task_type="SEQ_CLS")))
    model.save_pretrained("adapter")
    text = AutoTokenizer.from_pretrained(tiny).apply_chat_template(turns("Hi", "Yes"), return_tensors="pt")
    assert Scorer("adapter", weights={"LABEL_2": 1})(["Hi"], ["Yes"]) == roughly([model(**text).logits[0, 2].item()])


def test_so_does_one_with_several_outputs_and_weights_say_how_they_add_up(tiny):
    stock, tokenizer = classifier(tiny, 2, id2label={0: "bad", 1: "good"})
    bad, good = stock(**tokenizer.apply_chat_template(turns("Hi", "Yes"), return_tensors="pt")).logits[0].tolist()
    (line,) = Scorer("stock").predict([{"prompt": "Hi", "response": "Yes"}])
    assert line["predicted_ratings"] == roughly({"bad": bad, "good": good})
    assert Scorer("stock", weights={"good": 2, "bad": -1})(["Hi"], ["Yes"]) == roughly([2 * good - bad])
    with pytest.raises(PacklightError, match="several outputs: bad, good"):
        Scorer("stock")(["Hi"], ["Yes"])
    with pytest.raises(PacklightError, match="must name some of the model's attributes: bad, good"):
        Scorer("stock", weights={"fine": 1})


def test_so_does_an_encoder_on_the_frame_that_encoders_get(encoder):
    stock, tokenizer = classifier(encoder)
    expected = [
        stock(**tokenizer(f"User: {p} Assistant: {a}", return_tensors="pt")).logits.item()
        for p, a in zip(PROMPTS, ANSWERS, strict=True)
    ]
    assert Scorer("stock")(PROMPTS, ANSWERS) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("task", ["reward", "group", "critic", "process", "rating"])
@pytest.mark.parametrize("flags", [[], ["--data.max_length=96"]], ids=["default", "given"])
@pytest.mark.sampled(6)
def test_an_answer_that_does_not_fit_gets_none_and_its_neighbours_their_scores(cli, shallow, task, flags):
    scorer = Scorer(train(cli, shallow, task, *flags))
    found = scorer(["Hi", "Hi", "Hi", "red " * 3000], ["Yes", "one two\n" * 2000, "red " * 3000, "Yes"])
    rollout = [*turns("", "Yes")[1:], {"role": "tool", "content": "3 " * 3000}, *turns("", "Done")[1:]]
    assert scorer([turns("Hi")], [rollout]) == [None]
    assert found[:3] == [pytest.approx(scorer(["Hi"], ["Yes"])[0], abs=1e-4), None, None]


def test_what_cannot_be_scored_is_refused(cli, shallow):
    scorer = Scorer(train(cli, shallow, "reward"))
    for call, message in [
        (lambda: scorer(["Hi", "Hi"], ["Yes", None]), "index 1 cannot be read"),
        (lambda: scorer(["Hi", "Hi", [{"role": "nobody"}]], ["a", "b", "c"]), "index 2 cannot be read"),
        (lambda: scorer.predict([{"chosen": "a"}]), "index 0 cannot be read"),
        (lambda: scorer.predict("rows.jsonl"), "as a list of dicts"),
        (lambda: scorer("Hi", "No"), "a list of prompts"),
        (lambda: scorer(["Hi"], ["a", "b"]), "a list of prompts"),
        (lambda: Scorer(shallow), "LlamaForCausalLM, which gives no scores"),
        (lambda: Scorer("run", dtype="int8"), "choose one of"),
        (lambda: Scorer(train(cli, shallow, "judge", folder="judge"))(["Hi"], ["Yes"]), "no score for one answer"),
        (lambda: Scorer(train(cli, shallow, "reward", "--model=DPO", folder="dpo")), "DPO, which gives no scores"),
    ]:
        with pytest.raises(PacklightError, match=message):
            call()


def test_eight_answers_cost_under_twice_one_and_nothing_is_written(tiny, monkeypatch):
    classifier(tiny)
    Path("empty").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("empty").resolve()))
    monkeypatch.setattr(tempfile, "tempdir", str(Path("empty").resolve()))
    before, random_state = sorted(Path().rglob("*")), torch.get_rng_state()
    scorer, flops = Scorer("stock"), []
    for count in (1, 1, 8):
        with FlopCounterMode(display=False) as counter:
            scorer(["red green blue " * 100] * count, [f"{n} is it" for n in range(count)])
        flops.append(counter.get_total_flops())
    assert flops[1] < flops[2] < 2 * flops[1]
    assert sorted(Path().rglob("*")) == before and torch.get_rng_state().equal(random_state)


def test_it_keeps_its_dtype_under_a_callers_autocast_and_threads(tiny):
    classifier(tiny)
    scorer = Scorer("stock", device="cpu", dtype=torch.float32)
    expected = scorer(PROMPTS, ANSWERS)
    with torch.autocast("cpu", torch.bfloat16), ThreadPoolExecutor(3) as pool:
        assert scorer(PROMPTS, ANSWERS) == expected
        assert [*pool.map(lambda p, a: scorer([p], [a])[0], PROMPTS * 3, ANSWERS * 3)] == roughly(expected * 3)
    rounded = Scorer("stock", dtype="bfloat16")(PROMPTS, ANSWERS)
    assert rounded != expected and rounded == pytest.approx(expected, abs=0.05)


def test_it_loads_whole_weights_in_a_script_that_trains_with_zero_3(tiny):
    classifier(tiny)
    expected = Scorer("stock")(PROMPTS, ANSWERS)
    zero = SimpleNamespace(is_zero3=lambda: True)
    with replaced(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: zero):
        assert deepspeed.is_deepspeed_zero3_enabled() and Scorer("stock")(PROMPTS, ANSWERS) == expected


def test_it_is_the_reward_in_trls_grpo(tiny):
    classifier(tiny)
    scorer, logs = Scorer("stock"), []
    for reward in (scorer, "stock"):
        rows = [row | {"prompt": turns(row["prompt"])} for row in pairs(8)]
        (trainer := build("GRPO", tiny, False, rows, {"reward_funcs": [reward]}, beta=0.0)).train()
        logs.append(trainer.state.log_history[:2])
    assert "rewards/Scorer/mean" in logs[0][0] and logs[0][1]["grad_norm"] > 0
    for ours, theirs in zip(*logs, strict=True):
        assert (ours["reward"], ours["grad_norm"]) == pytest.approx((theirs["reward"], theirs["grad_norm"]), abs=1e-3)
