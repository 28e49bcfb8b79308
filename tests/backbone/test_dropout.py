"""Rows share their prefix's dropout draw only under a loss that is known to be a sum over rows."""

import pytest
import torch
import transformers

from packlight import savings, share_prefixes
from tests.backbone.test_groups_in_trl import ROWS, STEP
from tests.backbone.trainers import build, check_same_training, padded, trained
from tests.families import FAMILIES
from tests.helpers import flat, gradients, perturb, save_tiny

LORA = {"lora_dropout": 0.3}
GROUP = padded([[*range(100, 112), *range(7 * row, 7 * row + 3)] for row in range(1, 5)])
ALIKE = [row | {"prompt": ROWS[0]["prompt"], "chosen": f"{n} yes", "rejected": "no"} for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    "family, config, lora",
    [("llama", {}, LORA), ("gemma2", {}, LORA), ("llama", {"attention_dropout": 0.3}, False)],
    ids=["lora", "lora on the token-wise route", "attention"],
)
@pytest.mark.sampled(1)
def test_the_mean_gradient_is_the_stock_one(tokenizer, family, config, lora):
    trainer = build("SFT", save_tiny("model", tokenizer, family, **FAMILIES[family][1] | config), lora)
    perturb(trainer.model.train(), 0.2 if lora else 0.0)
    draws = 150

    def sample(count):
        """The mean of each entry of the gradient, and that mean's variance."""
        found = []
        for _ in range(count):
            trainer.compute_loss(trainer.model, dict(GROUP)).backward()
            found.append(flat({name: g for name, g in gradients(trainer.model).items() if "layers" in name}))
        return torch.stack(found).mean(0), torch.stack(found).var(0, correction=count > 1) / count

    expected, their_variance = sample(draws)
    share_prefixes(trainer)
    got, our_variance = sample(draws)
    trainer.model.eval()
    without_dropout, _ = sample(1)
    noise = (their_variance + our_variance).sum()
    assert savings(trainer).stock_calls == 0 and savings(trainer).token_ratio == 2.5
    # The second comparison shows that so many draws can tell a wrong mean from the right one.
    assert (got - expected).square().sum() < 1.5 * noise < 0.5 * (without_dropout - expected).square().sum()


@pytest.mark.parametrize("name", ["SFT", "GRPO", "RLOO", "plain"])
@pytest.mark.sampled(2)
def test_a_sum_over_rows_shares_with_dropout(tokenizer, name):
    model = save_tiny("model", tokenizer, attention_dropout=0.1)
    trainer = build(name, model, LORA, **STEP if name in ("GRPO", "RLOO") else {"rows": ALIKE})
    trained(trainer, True)
    assert savings(trainer).stock_calls == 0 and savings(trainer).token_ratio > 2.5


def test_rloos_kl_penalty_gets_a_draw_for_each_row(tiny):
    trained(trainer := build("RLOO", tiny, LORA, **STEP | {"beta": 0.1}), True)
    (reason,) = savings(trainer).reasons
    assert "compares the KL penalties" in reason and savings(trainer).shared_calls == 8


def contrast(outputs, labels, num_items_in_batch):
    return outputs.logits[:, 3].var(0).sum()


class Contrasting(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return contrast(model(**inputs), None, None)


@pytest.mark.parametrize(
    "name, family, options, reason",
    [
        ("DPO", "llama", {"disable_dropout": False}, "DPOTrainer is not known to be a sum"),
        ("Reward", "llama", {"disable_dropout": False}, "RewardTrainer is not known to be a sum"),
        ("GRPO", "llama", {"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ("plain", "llama", {"more": {"compute_loss_func": contrast}}, "a loss function of your own"),
        ("subclass", "llama", {}, "Contrasting is not known to be a sum"),
        ("SFT", "mixtral", {"router_aux_loss_coef": 1.0}, "router logits make a loss over all rows"),
        ("SFT", "gemma2", {}, "self_attn has dropout"),
    ],
)
@pytest.mark.sampled(3)
def test_any_other_loss_keeps_the_stock_draws(tokenizer, monkeypatch, name, family, options, reason):
    if name == "subclass":
        monkeypatch.setattr(transformers, "Trainer", Contrasting)
    model = save_tiny("model", tokenizer, family, **FAMILIES[family][1], attention_dropout=0.3)
    trainer = check_same_training(name.replace("subclass", "plain"), model, most=1.01, rows=ALIKE, **options)
    counts = savings(trainer.model)
    assert not counts.shared_calls and all(reason in found for found in counts.reasons) and counts.reasons
