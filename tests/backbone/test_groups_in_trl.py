"""In GRPO and RLOO, a prompt's answers share a micro-batch wherever that leaves each step's gradient as it was."""

import random
import sys
from functools import wraps

import pytest
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from packlight import savings
from tests.backbone.trainers import build, check_same_training, count_tokens, trained
from tests.distributed.processes import installed_apart, run
from tests.families import FAMILIES
from tests.helpers import distance, phrase, save_tiny

SCATTERED = "stay scattered over the micro-batches"
ROWS = [{"prompt": phrase(random.Random(n), 60, 70), "chosen": "", "rejected": ""} for n in range(24)]
STEP = {"rows": ROWS, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "beta": 0.0}
# A third of the tokens end an answer, so that the answers differ in length.
STEP |= {"generation_kwargs": {"eos_token_id": list(range(0, 2000, 3))}}


def test_eight_micro_batches_and_their_reward_model_compute_under_a_third_of_the_tokens(tiny, encoder):
    found = []
    for is_shared in (False, True):
        build("GRPO", tiny, False)  # This sets the seed from which the heads are drawn.
        judges = [AutoModelForSequenceClassification.from_pretrained(name, num_labels=1) for name in (tiny, encoder)]
        more = {"reward_funcs": [*judges, lambda completions, **_: [len(text) / 9 for text in completions]]}
        more["reward_processing_classes"] = [*map(AutoTokenizer.from_pretrained, (tiny, encoder)), None]
        trainer = build("GRPO", tiny, False, more=more, **STEP | {"gradient_accumulation_steps": 8})
        of_judge = count_tokens(judges[0])
        _, gradients, of_policy = trained(trainer, is_shared)
        found.append((gradients, *(sum(call.computed for call in calls) for calls in (of_policy, of_judge))))
    (expected, *more), (got, *fewer) = found
    assert max(map(distance, got, expected)) < 1e-4 and all(3 * a < b for a, b in zip(fewer, more, strict=True))
    assert savings(trainer).computed_tokens == sum(fewer) and savings(judges[0]).shared_calls == 2


REGROUPED = {name: {"loss_type": name} for name in ("dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")} | {
    "kl": {"beta": 0.1},
    "delta": {"delta": 1.001, "num_iterations": 2},
    "sequence": {"importance_sampling_level": "sequence", "loss_type": "luspo", "num_iterations": 2},
    "off-policy": {"off_policy_mask_threshold": 0.0, "num_iterations": 2},
    "two rounds in a step": {"steps_per_generation": 2},
}
KEPT = {
    "bnpo": ({"loss_type": "bnpo"}, "bnpo divides"),
    "quantile": ({"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
    "bonus": ({"entropy_coef": 0.5}, "entropy bonus"),
    "adaptive": ({"use_adaptive_entropy": True}, "entropy bonus"),
}


@pytest.mark.parametrize("case", REGROUPED)
@pytest.mark.sampled(2)
def test_regrouped_rows_keep_each_steps_gradient(tiny, log, case):
    check_same_training("GRPO", tiny, most=1 / 3, **STEP | REGROUPED[case])
    assert SCATTERED not in log.text


@pytest.mark.parametrize("options", [{}, {"beta": 0.1, "num_iterations": 2}])
def test_so_they_do_in_rloo(tiny, options):
    check_same_training("RLOO", tiny, most=1 / 3, **STEP | options)


@pytest.mark.parametrize("per_round, per_step, prompts", [(8, 4, 24), (6, 4, 6), (4, 6, 4), (3, 2, 3)])
@pytest.mark.sampled(1)
def test_no_row_moves_to_another_step_even_if_an_epoch_ends_inside_one(tiny, per_round, per_step, prompts):
    sizes = {"steps_per_generation": per_round, "gradient_accumulation_steps": per_step, "rows": ROWS[:prompts]}
    check_same_training("GRPO", tiny, **STEP | sizes | {"max_steps": 4})


@pytest.mark.parametrize("case", KEPT)
@pytest.mark.sampled(2)
def test_rows_stay_where_the_loss_depends_on_their_micro_batch(tiny, log, case):
    options, reason = KEPT[case]
    trainer = check_same_training("GRPO", tiny, **STEP | options)
    assert SCATTERED in log.text and reason in log.text and savings(trainer).token_ratio < 2


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.sampled(1)
def test_so_they_do_under_a_mixtures_auxiliary_loss(tokenizer, log, name):
    model = save_tiny("model", tokenizer, "mixtral", **FAMILIES["mixtral"][1])
    check_same_training(name, model, **STEP, router_aux_loss_coef=1.0)
    assert "auxiliary loss" in log.text


@pytest.mark.parametrize("how", ["subclass", "patched class", "wrapped", "another release"])
@pytest.mark.sampled(2)
def test_so_they_do_under_a_loss_that_is_not_known(tiny, log, monkeypatch, how):
    stock = trl.GRPOTrainer._compute_loss

    def weighted(self, model, inputs):
        return stock(self, model, inputs) * inputs["completion_mask"].sum()

    if how == "subclass":
        monkeypatch.setattr(trl, "GRPOTrainer", type("Mine", (trl.GRPOTrainer,), {"_compute_loss": weighted}))
    elif how != "another release":
        monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", wraps(stock)(weighted) if how == "wrapped" else weighted)
    else:
        monkeypatch.setattr(sys.modules["trl"], "__version__", "2.0.0")
    check_same_training("GRPO", tiny, **STEP)
    assert SCATTERED in log.text and ("this is 2.0.0" if "release" in how else "_compute_loss of its own") in log.text


@pytest.mark.sampled(1)
@pytest.mark.parametrize("release", ["1.17", "1.21"])
def test_other_releases_of_trl_keep_their_gradients_too(tiny, release):
    env = installed_apart(f"trl-{release}")
    assert f"Checked {release}." in run(__file__, tiny, env=env)


if __name__ == "__main__":
    for name in ("DPO", "Reward", "KTO", "SFT"):
        check_same_training(name, sys.argv[1])
    for options in REGROUPED.values():
        check_same_training("GRPO", sys.argv[1], most=1 / 3, **STEP | options)
    for options, _ in KEPT.values():
        check_same_training("GRPO", sys.argv[1], **STEP | options)
    check_same_training("RLOO", sys.argv[1], most=1 / 3, **STEP)
    check_same_training("SFT", sys.argv[1], packing=True, max_length=64)
    print(f"Checked {trl.__version__}")
