"""Smaller cases in which a run could end well with a wrong result, or fail although it is sound."""

from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, get_scheduler

from datamodules import Example, PacklightError, PreferenceDM, SupervisedDM, TaskDataset
from datamodules.preference import PreferenceDataset
from tasks import DPO, SFT, Backbone, RewardModel
from tests.cli.flags import LAST, RUN
from tests.helpers import distance, fit, metric, pair_flags, pairs, read_jsonl, save_tiny, write_jsonl

CHATS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(8)]


def test_float16_weights_train_only_under_lora(tiny):
    with pytest.raises(PacklightError, match="16-true cannot train whole weights"):
        fit(DPO(), PreferenceDM(tiny, pairs(4)), precision="16-true")
    assert fit(DPO(lora_rank=2), PreferenceDM(tiny, pairs(4)), precision="16-true").losses


def test_the_first_resumed_step_of_a_lengthened_run_has_the_schedules_rate(cli, shallow):
    cli("fit", *pair_flags(shallow, 16), "--data.val_fraction=0", "--model.schedule=cosine", "--model.lr=1e-3", *RUN)
    cli("fit", *LAST, "--trainer.max_epochs=3")
    schedule = get_scheduler("cosine", torch.optim.SGD([torch.zeros(1)], 1e-3), 0, 6).lr_lambdas[0]
    assert metric("run", "train/lr")[2:] == pytest.approx([1e-3 * schedule(step) for step in range(2, 6)])


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModelForSequenceClassification])
def test_a_hook_on_the_outer_model_runs_whenever_it_was_added(tiny, kind):
    model, batch = (
        kind.from_pretrained(tiny),
        next(iter(PreferenceDM(tiny, pairs(3), packing="shared").train_dataloader())),
    )
    before, calls = Backbone(model)(batch), []

    def flatten(module, inputs, output):
        calls.append(1)
        output.logits = output.logits * 0

    with model.register_forward_hook(flatten):
        hooked = Backbone(model)(batch)
    lengths = batch["target_sequence"].bincount()
    expected = -lengths * torch.tensor(2000).log() if kind is AutoModelForCausalLM else torch.zeros(6, 2)
    assert len(calls) == 6 and torch.allclose(hooked, expected)
    assert torch.equal(Backbone(model)(batch), before)


def test_a_healthy_falcon_run_logs_no_error(tokenizer, log):
    fit(RewardModel(), PreferenceDM(save_tiny("falcon", tokenizer, "falcon"), pairs(4)))
    assert "Error" not in log.text and "attention" in log.text


class WithPrompts(SupervisedDM.dataset_class):
    def examples(self, row):
        return super().examples(row) if self.split == "train" else [Example([self.text.prompt(row.text("prompt"))])]


class WithPromptsDM(SupervisedDM):
    dataset_class = WithPrompts

    def generation_metrics(self, batch, generations):
        return {"replies": [1.0] * len(generations)}


def test_fit_validates_on_prompts(tiny):
    fit(module := SFT(max_new_tokens=2), WithPromptsDM(tiny, CHATS, CHATS[:3]))
    assert module.trainer.callback_metrics["val/replies"] == 1


def test_sft_averages_over_the_targets_of_a_dataset_that_does_not_count_them(tiny):
    class Bare(TaskDataset):
        fields = ("prompt", "completion")

        def examples(self, row):
            return [Example(self.text.replies(row.text("prompt"), [row.text("completion")]))]

    class BareDM(SupervisedDM):
        dataset_class = Bare

    got, expected = (fit(SFT(), kind(tiny, CHATS, val_fraction=0)).gradients for kind in (BareDM, SupervisedDM))
    assert distance(got, expected) < 1e-6


class Weighted(PreferenceDataset):
    def examples(self, row):
        (example,) = super().examples(row)
        example.values["importance"] = row.number("importance")
        return [example]


class WeightedDM(PreferenceDM):
    dataset_class = Weighted


def test_generate_reads_bare_prompts_through_a_subclass(cli, tiny):
    path = write_jsonl("in.jsonl", [{"prompt": "red"}, *pairs(1)])
    for name in ("PreferenceDM", f"{__name__}.WeightedDM"):
        cli(
            "generate",
            f"--data={name}",
            f"--data.model_name={tiny}",
            f"--data.predict_data={path}",
            "--max_new_tokens=3",
            f"--output={name[0]}.jsonl",
        )
    assert read_jsonl("t.jsonl") == read_jsonl("P.jsonl") and all(line["completions"] for line in read_jsonl("t.jsonl"))


def test_options_in_a_config_are_handled_as_flags_are(cli, shallow):
    """A new batch size makes the stored accumulation stale, and `init_from` brings the tokens that it has trained."""
    flags = [*pair_flags(shallow, 24), "--data.val_fraction=0", "--data.special_tokens=[<a>]", "--data.batch_size=4"]
    cli("fit", *flags, "--trainer.accumulate_grad_batches=2", "--trainer.max_steps=1", *RUN)
    Path("a.yaml").write_text(yaml.safe_dump({"data": {"init_args": {"batch_size": 8}}}))
    cli("fit", *LAST, "--config=a.yaml")
    assert metric("run", "train/examples") == [8, 8, 8]
    Path("b.yaml").write_text(
        yaml.safe_dump({"model": {"class_path": "DPO", "init_args": {"init_from": "run/last.ckpt"}}})
    )
    cli("fit", "--data=PreferenceDM", "--data.train_data=a.jsonl", "--config=b.yaml", "--trainer.default_root_dir=more")
    assert torch.load("more/last.ckpt")["packlight"]["data"]["init_args"]["special_tokens"] == ["<a>"]
