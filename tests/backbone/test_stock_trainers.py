"""TRL's trainers and that of transformers train the same with `share_prefixes`."""

from pathlib import Path

import pytest
import torch

from tests.backbone import trainers
from tests.backbone.trainers import TRAINERS, check_same_training
from tests.distributed.processes import two_ranks
from tests.families import FAMILIES
from tests.guides import blocks
from tests.helpers import ROOT, SMOL, gradients, pairs, save_tiny, write_jsonl


@pytest.mark.parametrize("name", TRAINERS)
def test_each_trainer_keeps_its_losses_and_gradients(tiny, name):
    trainer = check_same_training(name, tiny)
    if name in ("DPO", "KTO", "GRPO"):
        assert "forward" in vars(trainer.ref_model.base_model)


@pytest.mark.parametrize("name", TRAINERS)
def test_so_it_does_with_lora_and_gradient_checkpointing(tiny, name):
    check_same_training(name, tiny, lora=True, gradient_checkpointing=True)


@pytest.mark.parametrize("family, name", [("mixtral", "DPO"), ("qwen3_5_text", "GRPO"), ("gemma2", "Reward")])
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
        if "make_batch" in code:
            assert names["logprobs"].shape == names["entropy"].shape == (5,) and gradients(names["backbone"])
        else:
            assert names["trainer"].state.global_step and "computes each shared prefix once" in log.text
            assert names["trainer"].args.bf16 and not torch.is_autocast_enabled("cpu")
