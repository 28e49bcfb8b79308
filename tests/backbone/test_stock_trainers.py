"""TRL's trainers and that of transformers train the same with `share_prefixes`."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from packlight import savings, share_prefixes
from tests.backbone import trainers
from tests.backbone.trainers import TRAINERS, check_same_training
from tests.distributed.processes import two_ranks
from tests.families import FAMILIES
from tests.guides import blocks
from tests.helpers import ROOT, SMOL, distance, gradients, pairs, save_tiny, write_jsonl


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.sampled(3)
def test_each_trainer_keeps_its_losses_and_gradients(tiny, name):
    trainer = check_same_training(name, tiny)
    if name in ("DPO", "KTO", "GRPO"):
        assert "forward" in vars(trainer.ref_model.base_model)


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.sampled(1)
def test_so_it_does_with_lora_and_gradient_checkpointing(tiny, name):
    check_same_training(name, tiny, lora=True, gradient_checkpointing=True)


@pytest.mark.parametrize("family, name", [("mixtral", "DPO"), ("qwen3_5_text", "GRPO"), ("gemma2", "Reward")])
@pytest.mark.sampled(1)
def test_so_it_does_with_experts_hybrids_and_the_token_wise_route(tokenizer, family, name):
    check_same_training(name, save_tiny("model", tokenizer, family, **FAMILIES[family][1]), gradient_checkpointing=True)


def test_so_it_does_on_two_ranks(tiny):
    with two_ranks(trainers.__file__, tiny):
        pass
    assert len(list(Path().glob("*-of-2"))) == 2 * len(TRAINERS)


def test_the_programs_in_the_guide_and_the_readme(tiny, log):
    write_jsonl("pairs.jsonl", pairs(4))
    for code in [*blocks("any-trainer.md", "python"), blocks("README.md", "python", ROOT)[0]]:
        log.clear()
        exec(code.replace(SMOL, tiny).replace('Config("out"', 'Config("out", use_cpu=True'), names := {})
        assert names["trainer"].state.global_step and "computes each shared prefix once" in log.text
        assert names["trainer"].args.bf16 and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("left", [False, True])
def test_label_smoothing_is_shared_unless_it_reads_padding(tiny, log, left):
    found, call = [], trainers.padded([[*range(9, 40), 7], [*range(9, 40), 8, 9, 10]], left)
    call["labels"] = call["input_ids"].where(call["attention_mask"] > 0, -100)  # As transformers' collator has them.
    for share in (lambda trainer: trainer, share_prefixes):
        trainer = share(trainers.build("plain", tiny, False, label_smoothing_factor=0.1))
        trainer.compute_loss(trainer.model.train(), dict(call)).backward()
        found.append(gradients(trainer.model))
    assert (
        distance(*found) < 1e-4 and ("a label is predicted from padding" if left else "shared prefix once") in log.text
    )


def test_a_covered_trainer_follows_a_later_patch_of_its_class_and_can_be_copied(tiny, monkeypatch):
    trainer, stock = share_prefixes(trainers.build("plain", tiny, False)), transformers.Trainer.compute_loss
    expected = copy.deepcopy(trainer).train().training_loss
    assert trainer.state.global_step == 0 and not savings(trainer).shared_calls
    monkeypatch.setattr(transformers.Trainer, "compute_loss", lambda *a, **k: stock(*a, **k) + 100)
    assert trainer.train().training_loss == pytest.approx(expected + 100)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_loss_of_ones_own_gets_no_unnoticed_stand_in_from_its_reference(tokenizer, monkeypatch, is_masked):
    class Distilling(transformers.Trainer):
        def __init__(self, model, *args):
            super().__init__(model, *args)
            self.ref_model = copy.deepcopy(model).eval()

        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = self.ref_model(**inputs, use_cache=False).logits
            errors = (model(**inputs).logits - target).square().mean(-1)
            return (errors * inputs["attention_mask"] if is_masked else errors).mean()

    monkeypatch.setattr(transformers, "Trainer", Distilling)
    model = save_tiny(
        "model", tokenizer, attention_dropout=0.0 if is_masked else 0.1
    )  # Dropout keeps the policy stock.
    assert savings(check_same_training("plain", model, most=1.01).ref_model).shared_calls == is_masked


def test_a_model_that_the_trainer_makes_anew_is_covered(tiny, log):
    trainer = trainers.build("plain", tiny, False)
    trainer.model_init, first = lambda: AutoModelForCausalLM.from_pretrained(tiny), trainer.model
    share_prefixes(trainer).train()
    assert trainer.model is not first and "computes each shared prefix once" in log.text


def test_trls_head_skips_prompts_and_padding_only_in_a_covered_trainer(tiny):
    flops = []
    for share in (share_prefixes, lambda trainer: [*map(share_prefixes, (trainer.model, trainer.ref_model))]):
        share(trainer := trainers.build("DPO", tiny, False))
        batch = trainer.data_collator(list(trainer.train_dataset))
        trainer.compute_loss(trainer.model.train(), batch)  # The first call runs the proof.
        with FlopCounterMode(display=False) as counter:
            trainer.compute_loss(trainer.model, batch)
        flops.append(counter.get_total_flops())
    assert flops[0] < 0.8 * flops[1]
