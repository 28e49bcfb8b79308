"""A program that follows a release's user docs keeps working. `0.2.0/docs` holds that release's own code blocks."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification

from tests import guides
from tests.helpers import BERT, SMOL, assistant, metric, pairs, read_jsonl, sample, user, write_jsonl

RELEASED = Path(__file__).parent / "0.2.0/docs"
blocks, commands = partial(guides.blocks, folder=RELEASED), partial(guides.commands, folder=RELEASED)
run_commands = partial(guides.run_commands, language="bash|console", folder=RELEASED)


@pytest.fixture(autouse=True)
def files_that_the_pages_name():
    rows = pairs(8)
    write_jsonl("pairs.jsonl", rows)
    judged = [{"input": r["prompt"], "output_1": r["chosen"], "output_2": r["rejected"], "label": 1} for r in rows]
    write_jsonl("llmbar.jsonl", judged)
    write_jsonl("runs.jsonl", [{"traj": [user(r["prompt"]), assistant(r["chosen"])], "reward": 1} for r in rows])
    write_jsonl("questions.jsonl", sample("gsm8k", "eval")[:1])


@pytest.mark.parametrize(
    "page, result",
    [
        ("README.md", "report.html"),
        ("data.md", "runs/ArenaDM*/last.ckpt"),
        ("evaluation.md", "rows.jsonl"),
        ("memory.md", "runs/nf4/model/model.safetensors"),
        ("models.md", "runs/best/best.ckpt"),
        ("starting-points.md", "runs/dpo/model/model.safetensors"),
        ("tasks.md", "runs/PretokenizedDM*/last.ckpt"),
        ("templates.md", "runs/SupervisedDM*/last.ckpt"),
    ],
)
def test_the_commands_of_a_page(cli, shallow, like_the_default, page, result):
    run_commands(cli, page, like_the_default if page in ("tasks.md", "templates.md") else shallow)
    assert list(Path().glob(result))


def test_the_commands_for_rounds(cli, shallow):
    run_commands(cli, "rounds.md", shallow, language="bash")
    assert len(read_jsonl("runs/samples3.jsonl")) == 8
    sampling, training = commands("rounds.md", shallow, "console")
    cli(*sampling, "--max_new_tokens=4")
    (line,) = read_jsonl("rollouts.jsonl")
    write_jsonl("rollouts.jsonl", [line | {"rewards": [1, *line["rewards"][1:]]}])  # A random model is never right.
    cli(*training)
    assert list(Path().glob("runs/GroupDM*/last.ckpt"))


def test_the_commands_for_several_gpus_are_understood(cli, capsys, shallow):
    found = list(commands("distributed.md", shallow))
    assert len(found) == 4
    for words in found:
        with pytest.raises(SystemExit, match="0"):
            cli(*words, "--print_config")
        assert yaml.safe_load(capsys.readouterr().out)["trainer"]["strategy"] != "auto"


def test_the_commands_and_the_program_for_export(cli, shallow):
    run_commands(cli, "export.md", shallow)
    names = {}
    exec(blocks("export.md", "python")[0].replace(SMOL, shallow), names)
    ids, whole = torch.tensor([[5, 6, 7]]), AutoModelForSequenceClassification.from_pretrained("runs/lora/model")
    torch.testing.assert_close(names["model"](ids).logits, whole(ids).logits)


def test_ones_own_task_and_loss(cli, tiny, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for module in ("reviews", "hinge"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    task, check, model = blocks("extending.md", "python")
    for name, text in (("reviews.py", task), ("hinge.py", model), ("reviews.csv", *blocks("extending.md", "csv"))):
        Path(name).write_text(text)
    run_commands(cli, "extending.md", tiny)
    exec(check.replace(SMOL, tiny), {})
    assert [sum(line["probabilities"]) for line in read_jsonl("predictions.jsonl")] == pytest.approx([1] * 4)
    assert metric("runs/hinge", "val/examples") == [16]


@pytest.mark.parametrize("page, number", [("README.md", 0), *(("own-loop.md", number) for number in range(5))])
def test_ones_own_loop(shallow, encoder, page, number):
    names = {"__name__": __name__}
    exec(blocks(page, "python")[number].replace(SMOL, shallow).replace(BERT, encoder), names)
    if "batch" in names:
        assert "shared_ids" in names["batch"]
    elif "trainer" in names:
        assert getattr(names["trainer"].state, "global_step", 0) or names["trainer"].global_step
    else:
        assert names["data"].trainer.global_step == 1
