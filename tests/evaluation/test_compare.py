"""`compare`, against calculations from the lines of `test`, `predict` and `generate`."""

import gc
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from tasks import BaseTask, Outcome, RewardModel, target_counts
from tasks.cli import main
from tasks.weights.model_spec import ModelSpec
from tests.cli.flags import task_flags
from tests.distributed.processes import TRAIN, run
from tests.helpers import GPT2, assistant, pairs, read_jsonl, save_classifier, save_tiny, user, write_jsonl
from tests.tasks_table import TASKS

CPU = "--trainer.accelerator=cpu"


def held_out(count):
    """Conversations of two rows each, in two subsets."""
    rows = [
        row | {"prompt": f"Other {row['prompt']}", "kind": "ab"[at % 3 > 0]} for at, row in enumerate(pairs(count, 1))
    ]
    later = [[user(row["prompt"]), assistant("Well?"), user("Again")] for row in rows]
    return rows + [row | {"prompt": turns} for row, turns in zip(rows, later, strict=True)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shallow):
    """The checkpoints of a few runs on the same pairs, by name."""
    folder = tmp_path_factory.mktemp("runs")
    rows = write_jsonl(folder / "train.jsonl", pairs(32))
    texts = ["--data=SupervisedDM", "--data.columns={completion: chosen}"]
    recipes = {
        "weak": ["--model=RewardModel", "--model.lr=1e-5"],
        "strong": ["--model=RewardModel", "--model.lr=1e-2", "--trainer.max_epochs=3"],
        "dpo": ["--model.lr=1e-2"],
        "sft": [*texts, "--model.lr=1e-2", "--model.lora_rank=2"],
        "later": ["--model.lr=1e-2", "--model.beta=0.5", f"--model.init_from={folder}/dpo/last.ckpt"],
        "by length": [f"--model={__name__}.ByLength"],
    }
    for name, flags in recipes.items():
        common = [
            "--data=PreferenceDM",
            f"--data.model_name={shallow}",
            f"--data.train_data={rows}",
            "--data.val_fraction=0",
        ]
        main(["fit", *common, *flags, CPU, f"--trainer.default_root_dir={folder / name}"])
    return {name: str(folder / name / "last.ckpt") for name in recipes} | {"base": shallow}


class ByLength(RewardModel):
    def scores(self, batch):
        return 0 * super().scores(batch) + target_counts(batch)[:, None].float().sqrt()


def compared(cli, first, second, rows, *flags):
    data = ["--data.test_data", write_jsonl("rows.jsonl", rows)] if rows else []
    return json.loads(cli("compare", "--first", first, "--second", second, *data, *flags, "--json"))


def gaps(cli, name, *flags):
    cli("predict", *flags, "--data.predict_data=rows.jsonl")
    return np.array([line[f"chosen_{name}"] - line[f"rejected_{name}"] for line in read_jsonl("predictions.jsonl")])


def test_two_reward_models_are_paired_by_row_and_clustered_by_conversation(cli, runs):
    found = compared(cli, runs["weak"], runs["strong"], rows := held_out(21), "--data.metrics_by=kind")
    first, second = (gaps(cli, "reward", "--ckpt_path", runs[name]) for name in ("weak", "strong"))
    for name, (a, b) in {
        "accuracy": (first > 0, second > 0),
        "loss": (np.logaddexp(0, -first), np.logaddexp(0, -second)),
    }.items():
        by_conversation = (b * 1.0 - a).reshape(2, 21).mean(0)
        mean, spread = by_conversation.mean(), 2.086 * by_conversation.std(ddof=1) / 21**0.5
        if name == "accuracy":  # Half a row for each side widens this one a little.
            spread, plain = found["metrics"][name]["high"] - mean, spread
            assert plain < spread < 1.1 * plain
        expected = {
            "first": a.mean(),
            "second": b.mean(),
            "difference": mean,
            "low": mean - spread,
            "high": mean + spread,
        }
        assert found["metrics"][name] == pytest.approx(expected | {"verdict": "better"}, abs=1e-4)
        is_a = np.array([row["kind"] == "a" for row in rows])
        assert found["subsets"]["a"][name]["second"] == pytest.approx(b[is_a].mean(), abs=1e-5)
    assert found["metrics"]["accuracy_over_subsets"]["first"] == pytest.approx(
        ((first > 0)[is_a].mean() + (first > 0)[~is_a].mean()) / 2
    )
    text = cli(
        "compare", "--first", runs["strong"], "--second", Path(runs["weak"]).parent, "--data.test_data=rows.jsonl", CPU
    )
    assert [line.split()[-1] for line in text.splitlines() if line.split()[:1] == ["loss"]] == ["worse"]


def test_a_checkpoint_and_its_export_do_not_differ(cli, runs):
    cli("export", "--ckpt_path", runs["strong"], "--output=export")
    found = compared(cli, runs["strong"], "export", held_out(5))
    assert {figure["verdict"] for figure in found["metrics"].values()} == {"no clear difference"}
    assert found["answer"] == {"metric": "accuracy", "verdict": "no clear difference"} and not found["notes"]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.sampled(2)
def test_every_model_class_gets_the_figures_of_test(cli, shallow, like_the_default, task):
    shallow = like_the_default if task == "pretokenized" else shallow  # That sample's ids need the whole tokenizer.
    cli("fit", *task_flags(task, shallow), "--model.lr=1e-2", "--trainer.default_root_dir=run")
    found = compared(cli, shallow, "run/last.ckpt", None, "--html=page.html")["metrics"]
    cli("test", "--ckpt_path=run/last.ckpt", "--trainer.default_root_dir=logs")
    with open("logs/metrics.csv") as file:
        names, numbers = (line.strip().split(",") for line in file)
    logged = {
        name[5:]: float(n)
        for name, n in zip(names, numbers, strict=True)
        if name.startswith("test/") and "examples" not in name
    }
    assert {name: figure["second"] for name, figure in found.items()} == pytest.approx(
        {k: v for k, v in logged.items() if k in found}, rel=1e-4, abs=1e-5
    )
    assert logged.keys() - found.keys() <= {"top1"} and all(
        f["low"] <= f["difference"] <= f["high"] for f in found.values()
    )


def test_a_reward_model_beside_its_start_is_said_to_meet_a_random_head(cli, shallow):
    cli("fit", *task_flags("reward", shallow), "--trainer.max_steps=1", "--trainer.default_root_dir=reward")
    notes = compared(cli, shallow, "reward", held_out(6))["notes"]
    assert [note.split()[0] for note in notes if "no trained head" in note] == [shallow]


def test_a_policy_beside_its_start_its_next_round_and_another_class(cli, runs):
    found = compared(cli, runs["base"], runs["dpo"], held_out(6))
    base = gaps(cli, "logprob", "--data=PreferenceDM", "--data.model_name", runs["base"])
    dpo, later = (gaps(cli, "logprob", "--ckpt_path", runs[name]) - base for name in ("dpo", "later"))
    assert (found["metrics"]["accuracy"]["first"], found["metrics"]["accuracy"]["second"]) == (0.5, (dpo > 0).mean())
    assert found["metrics"]["margin"]["difference"] == pytest.approx(0.1 * dpo.mean(), abs=1e-4)

    found = compared(cli, runs["dpo"], runs["later"], held_out(6))
    assert found["metrics"]["accuracy"]["second"] == (later > 0).mean() and not found["metrics"].keys() & {
        "loss",
        "margin",
    }
    assert "both are measured against" in found["notes"][0] and "different options" in found["notes"][1]

    assert "margin" in compared(cli, runs["dpo"], runs["sft"], held_out(6), "--data.columns=null")["metrics"]
    found = compared(cli, runs["sft"], runs["dpo"], held_out(6))
    cli("export", "--ckpt_path", runs["sft"], "--output=sft")
    sft = gaps(cli, "logprob", "--data=PreferenceDM", "--model=DPO", "--data.model_name=sft") - base
    assert found["metrics"]["margin"]["first"] == pytest.approx(0.1 * sft.mean(), abs=1e-4)


def test_a_model_of_another_class_that_has_barely_moved_is_not_its_own_reference(cli, runs):
    cli(
        "fit",
        "--data=SupervisedDM",
        f"--data.model_name={runs['base']}",
        "--model.lr=2e-5",
        "--trainer.default_root_dir=sft",
    )
    cli("export", "--ckpt_path=sft/last.ckpt", "--output=moved")
    found = compared(cli, runs["base"], "sft", held_out(6), "--data=PreferenceDM")["metrics"]
    base, moved = (
        gaps(cli, "logprob", "--data=PreferenceDM", "--model=DPO", "--data.model_name", name)
        for name in (runs["base"], "moved")
    )
    assert found["accuracy"]["second"] == (moved > base).mean()
    assert found["margin"]["second"] == pytest.approx(0.1 * (moved - base).mean(), rel=0.05)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_in_half_precision_only_the_start_counts_as_its_own_reference(cli, runs, precision):
    cli(
        "fit",
        "--data=PreferenceDM",
        f"--data.model_name={runs['base']}",
        "--model.lr=3e-4",
        "--trainer.default_root_dir=dpo",
    )
    found = compared(cli, runs["base"], "dpo", held_out(6), f"--trainer.precision={precision}")
    assert found["metrics"]["accuracy"]["first"] == 0.5 and found["metrics"]["margin"]["second"] != 0
    assert [note[:15] for note in found["notes"] if "the reference itself" in note] == ["The first model"]


def test_rows_that_either_model_was_trained_on_stand_apart(cli, runs):
    clean = compared(cli, runs["strong"], runs["base"], held_out(4))
    found = compared(cli, runs["strong"], runs["base"], [*pairs(3), *held_out(4)])
    assert found["metrics"]["loss"] == pytest.approx(clean["metrics"]["loss"], abs=1e-5) and found["examples"] == 8
    assert found["subsets"].keys() == {"seen_in_training", "not_seen_in_training"} and "3 of the examples" in " ".join(
        found["notes"]
    )
    seen = compared(cli, runs["weak"], runs["strong"], pairs(8))
    assert "every one of these rows" in seen["notes"][0] and seen["metrics"]["loss"]["high"] < 0
    assert seen["metrics"]["loss"]["verdict"] == "better on training rows"


def test_one_model_is_in_memory_at_a_time_and_progress_is_shown(cli, runs, monkeypatch, log):
    def count():
        return sum(
            type(thing).__name__.startswith("LlamaFor")
            for thing in gc.get_objects()
            if issubclass(type(thing), PreTrainedModel)
        )

    gc.collect()
    build, before, seen = ModelSpec.build, count(), []
    monkeypatch.setattr(ModelSpec, "build", lambda self: seen.append(count() - before) or build(self))
    compared(cli, runs["weak"], runs["strong"], held_out(2))
    compared(cli, runs["base"], runs["dpo"], held_out(2), "--judge", runs["strong"], "--max_new_tokens=2")
    assert seen == [0] * 7 and "answers the prompts" in log.text and "scores the answers" in log.text


def talkative(folder, name, stop):
    """A copy of the model that stops with this logit."""
    model = AutoModelForCausalLM.from_pretrained(name)
    model.model.embed_tokens.weight.data[:, 0] = 1
    model.lm_head.weight.data[model.config.eos_token_id, 0] = stop
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def test_win_rates_are_those_of_the_same_samples_under_the_judge(cli, runs):
    names, sampling = (
        [talkative("brief", runs["base"], 1.7), talkative("long", runs["base"], 1.5)],
        ["--samples=3", "--max_new_tokens=12"],
    )
    rows = [{"prompt": row["prompt"], "kind": "ab"[at % 2]} for at, row in enumerate(pairs(60))]
    flags = ["--data=PreferenceDM", "--data.batch_size=30", *sampling]
    found = compared(cli, *names, rows, *flags, "--judge", runs["strong"], "--data.metrics_by=kind")
    lines = []
    for name in names:
        cli("generate", *flags, "--data.model_name", name, "--data.predict_data=rows.jsonl", "--seed_everything=0")
        cli("predict", "--data=GroupDM", "--ckpt_path", runs["strong"], "--data.predict_data=samples.jsonl")
        lines.append(read_jsonl("predictions.jsonl"))
    rewards, texts, unfinished = (
        np.array([[line[key] for line in own] for own in lines]) for key in ("rewards", "completions", "unfinished")
    )
    is_tie = (texts[0] == texts[1]) & (unfinished[0] == unfinished[1])
    wins, metrics = np.where(is_tie, 0.5, rewards[1] > rewards[0]), found["metrics"]
    assert (
        0 < is_tie.mean() < 1
        and metrics["win_rate"]["second"] == pytest.approx(wins.mean()) == 1 - metrics["win_rate"]["first"]
    )
    spread = 2.001 * (4 * wins.mean(1).var(ddof=1) / 60 + 1 / 61**2) ** 0.5  # The last term is the two half rows.
    assert metrics["win_rate"]["high"] == pytest.approx(2 * wins.mean() - 1 + spread, abs=1e-4)
    assert found["subsets"]["b"]["win_rate"]["second"] == pytest.approx(wins[1::2].mean())
    assert (
        metrics["stopped"]["first"] == pytest.approx(1 - unfinished[0].mean())
        and metrics["length"]["verdict"] == "higher"
    )
    assert metrics["length"]["second"] == pytest.approx(
        np.mean([len(ids) for line in lines[1] for ids in line["completion_ids"]])
    )

    metrics = compared(cli, *names, rows, *flags, "--judge", runs["by length"])["metrics"]
    assert metrics["win_rate"]["verdict"] == "better" and metrics["win_rate"]["second"] > 0.65
    assert metrics["length_controlled_win_rate"]["second"] == pytest.approx(0.5, abs=0.03)
    assert metrics["length_controlled_win_rate"]["verdict"] == "no clear difference"


@pytest.mark.parametrize("task", ["arena", "critic", "rating"])
@pytest.mark.sampled(1)
def test_a_judge_a_critic_or_a_regression_decides_the_win_rate(cli, runs, task):
    cli("fit", f"--config={task}", f"--data.model_name={runs['base']}", "--trainer.default_root_dir=judge")
    rows, names = [{"prompt": row["prompt"]} for row in pairs(12, 3)], (runs["base"], runs["sft"])
    flags = ["--data=PreferenceDM", "--samples=1", "--max_new_tokens=6"]
    found = compared(cli, *names, rows, *flags, "--judge=judge")["metrics"]["win_rate"]["second"]
    sides = []
    for source in (["--data.model_name", names[0]], ["--ckpt_path", names[1], "--data.columns=null"]):
        cli("generate", *flags, *source, "--data.predict_data=rows.jsonl", "--seed_everything=0")
        sides.append(read_jsonl("samples.jsonl"))

    def predicted(rows):
        cli("predict", "--ckpt_path=judge", f"--data.predict_data={write_jsonl('judged.jsonl', rows)}")
        return read_jsonl("predictions.jsonl")

    def rewards(own, other):
        texts = [
            (row["prompt"], *a["completions"], *b["completions"]) for row, a, b in zip(rows, own, other, strict=True)
        ]
        if task == "arena":
            lines = predicted({"prompt": p, "response_a": a, "response_b": b} for p, a, b in texts)
            return np.array([line["probabilities"][0] - line["probabilities"][1] for line in lines])
        if task == "critic":
            return np.array(
                [line["predicted_rating"] for line in predicted({"prompt": p, "continuation": a} for p, a, _ in texts)]
            )
        ended = (
            {"prompt": p, "response": a, "unfinished": line["unfinished"][0]}
            for (p, a, _), line in zip(texts, own, strict=True)
        )
        return np.array([sum(line["predicted_ratings"].values()) for line in predicted(ended)])

    wins = (1 + np.sign(rewards(*sides[::-1]) - rewards(*sides))) / 2
    assert 0 < found < 1 and found == pytest.approx(wins.mean())


def test_a_judges_figures_know_conversations_and_training_rows(cli, runs):
    def judged(rows):
        return compared(
            cli,
            runs["base"],
            runs["dpo"],
            [{"prompt": row["prompt"]} for row in rows],
            "--judge",
            runs["weak"],
            "--max_new_tokens=3",
        )

    found = judged([*pairs(3), *held_out(6)])
    assert (
        found["examples"] == 12
        and "win_rate" in found["subsets"]["seen_in_training"]
        and "lack the labels" in found["notes"][0]
    )
    assert judged(held_out(1))["metrics"]["length"]["low"] is None  # One conversation shows no spread.
    assert "bta" in cli(
        "compare",
        "--first",
        runs["base"],
        "--second",
        runs["dpo"],
        "--judge",
        runs["weak"],
        "--data.test_data=rows.jsonl",
        "--model.bta=1",
        fails=True,
    )


class Hinge(BaseTask):
    def head_size(self):
        return 1

    def outcome(self, batch):
        chosen, rejected = self.scores(batch)[:, 0].chunk(2)
        return Outcome((1 - chosen + rejected).relu(), {"accuracy": chosen > rejected, "inaccuracy": chosen < rejected})


def test_a_loss_of_ones_own_and_runs_with_other_limits(cli, runs):
    flags = [*task_flags("dpo", runs["base"]), "--data.train_data", write_jsonl("train.jsonl", pairs(8))]
    cli("fit", *flags, f"--model={__name__}.Hinge", "--data.max_length=60", "--trainer.default_root_dir=hinge")
    found = compared(cli, "hinge", runs["strong"], held_out(4))
    assert found["metrics"].keys() == {"accuracy"} and any("its own max_length" in note for note in found["notes"])
    cli("fit", *flags, "--model.lr=1e-9", "--data.max_length=45", "--trainer.default_root_dir=short")
    cli("fit", *flags, "--model.lr=1e-9", "--trainer.default_root_dir=long")
    assert compared(cli, "long", "short", held_out(4))["metrics"]["chosen_logprob"]["difference"] == pytest.approx(
        0, abs=1e-3
    )


def test_models_that_cannot_be_compared_get_the_reason(cli, runs):
    other = save_tiny("other", AutoTokenizer.from_pretrained(GPT2), hidden_size=8, num_hidden_layers=1)
    rows = f"--data.test_data={write_jsonl('rows.jsonl', held_out(2))}"
    for first, second, flags, reason in [
        (runs["dpo"], runs["strong"], [], "is a language model, and"),
        (save_classifier("scorer", runs["base"]), runs["dpo"], [], "one gives scores"),
        (runs["base"], runs["base"], [], "Choose a DataModule with --data"),
        (runs["dpo"], "gone.ckpt", [], "cannot be read as a checkpoint"),
        (other, runs["sft"], [], "different tokenizers"),
        (runs["weak"], runs["strong"], ["--judge", runs["strong"]], "a RewardModel gives none"),
        (runs["base"], runs["dpo"], ["--judge", runs["dpo"]], "must be a model that scores or compares"),
        (runs["base"], runs["dpo"], ["--samples=2"], "Give --judge"),
        (runs["base"], runs["dpo"], ["--ckpt_path", runs["dpo"]], "Leave out --ckpt_path"),
        (runs["base"], runs["dpo"], ["--html=rows.jsonl"], "is an input"),
    ]:
        assert reason in cli("compare", "--first", first, "--second", second, rows, *flags, fails=True)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.text += text


def test_users_text_stays_text_and_the_pages_load_nothing(cli, runs):
    attack = '<img src=x onerror="alert(1)"></dd><script>{{ 7 * 7 }}</script>'
    rows = [row | {"chosen": row["chosen"] + attack, "kind": attack + row["kind"], attack: 1} for row in held_out(3)]
    compared(
        cli,
        runs["base"],
        runs["dpo"],
        rows,
        "--data.metrics_by=kind",
        "--html=page.html",
        "--judge",
        runs["strong"],
        "--max_new_tokens=3",
    )
    flags = [
        "--data=PreferenceDM",
        "--data.model_name",
        runs["base"],
        "--data.val_data=rows.jsonl",
        "--data.metrics_by=kind",
    ]
    cli(
        "fit",
        *flags,
        "--data.train_data",
        write_jsonl("train.jsonl", pairs(4)),
        "--trainer.default_root_dir=run",
        "--config=replies",
    )
    for page in map(Page, ("page.html", "run/report.html")):
        assert page.text.count(attack) > 5 and "polyline" in page.tags and "url(" not in page.text
        assert not page.tags & {"script", "img", "link", "iframe"} and not page.attributes & {"src", "href", "onerror"}


def test_two_ranks_give_the_same_figures(cli, runs):
    words = [
        "--judge",
        runs["strong"],
        "--max_new_tokens=4",
        "--samples=2",
        "--data.metrics_by=kind",
        "--data.batch_size=2",
    ]
    one = compared(cli, runs["base"], runs["dpo"], held_out(5), *words)
    sides = ["--first", runs["base"], "--second", runs["dpo"], "--data.test_data=rows.jsonl"]
    output = run(TRAIN, "compare", *sides, *words, CPU, "--trainer.devices=2", "--json")
    (two,) = (json.loads(line) for line in output.splitlines() if line.startswith('{"first"'))
    for got, expected in ((two["metrics"], one["metrics"]), (two["subsets"]["a"], one["subsets"]["a"])):
        assert got == {name: pytest.approx(figure, abs=1e-3) for name, figure in expected.items()} and "win_rate" in got


@pytest.mark.parametrize(
    "task, name",
    [("reward", "accuracy"), ("grpo", "accuracy"), ("arena", "log_loss"), ("kto", "loss"), ("gsm8k", "exact_match")],
)
@pytest.mark.sampled(3)
def test_the_answer_rests_on_the_metric_that_the_class_declares(cli, shallow, task, name):
    cli("fit", *task_flags(task, shallow), "--model.lr=1e-2", "--ckpt_path=run")
    found = compared(cli, shallow, "run", None)
    assert found["answer"] == {"metric": name, "verdict": found["metrics"][name]["verdict"]}
    assert task != "grpo" or found["metrics"]["accuracy"]["first"] == 0.5


def test_a_judge_gives_no_verdict_on_answers_that_were_mostly_cut_off(cli, runs):
    found = compared(cli, runs["base"], runs["dpo"], held_out(20), "--judge", runs["strong"], "--max_new_tokens=2")
    assert found["answer"] == {"metric": "length_controlled_win_rate", "verdict": "no verdict"}
    assert found["metrics"]["win_rate"]["verdict"] == "no verdict" and found["metrics"]["stopped"]["first"] < 0.5
    assert any("cut off at the token limit. Raise --max_new_tokens" in note for note in found["notes"])
