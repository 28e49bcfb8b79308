"""What a user is told of the savings: in the trainer's logs, by `savings`, and when a run has saved little."""

from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from packlight import PacklightError, savings, share_prefixes
from tests.backbone.test_dropout import ALIKE, GROUP
from tests.backbone.trainers import TRAINERS, build, check_logged_ratio, check_same_training, padded

LITTLE = "Prefix sharing saved only"


@pytest.mark.parametrize("name", TRAINERS)
def test_the_logged_ratio_is_that_of_an_independent_count(tiny, log, name):
    check_logged_ratio(name, tiny)
    assert LITTLE not in log.text and "With prefix sharing, this run computed" in log.text


def test_the_ratio_reaches_a_logger_and_an_evaluation_and_a_second_call_changes_nothing(tiny):
    trainer = share_prefixes(share_prefixes(build("Reward", tiny, False, report_to=["tensorboard"])))
    trainer.train()
    before = savings(trainer)
    assert "packlight/token_ratio" not in trainer.evaluate(trainer.train_dataset)  # A search would optimize it.
    after, logged = savings(trainer), trainer.state.log_history[-1]["packlight/token_ratio"]
    assert before.shared_calls == 2 and after == savings(trainer.model)
    assert logged == (after.padded_tokens - before.padded_tokens) / (after.computed_tokens - before.computed_tokens)
    events = EventAccumulator(str(next(Path("out/runs").iterdir()))).Reload()
    first = events.Scalars("train/packlight/token_ratio")[0].value
    assert first == pytest.approx(trainer.state.log_history[0]["packlight/token_ratio"])


def test_savings_counts_calls_that_fall_back_and_neither_generation_nor_the_proof(tiny):
    model = share_prefixes(AutoModelForCausalLM.from_pretrained(tiny)).train()
    assert savings(model).token_ratio == 1
    model(**GROUP)
    model.generate(GROUP["input_ids"], max_new_tokens=3)
    for _ in range(2):
        model(**padded([[3, 4, 5], [6, 7, 8]]))
    model(inputs_embeds=torch.ones(2, 5, 32))
    found = savings(model)
    assert (found.shared_calls, found.stock_calls, found.padded_tokens, found.computed_tokens) == (1, 3, 82, 46)
    calls, common, embeddings, tokens = str(found).splitlines()
    assert calls == "Calls: 1 shared, 3 not shared." and tokens == "Tokens: 82 padded, 46 computed, a ratio of 1.78."
    assert "2 not shared, because their rows have little in common" in common and "inputs_embeds" in embeddings


def test_savings_refuses_what_does_not_share(tiny):
    for wrong in (tiny, AutoModelForCausalLM.from_pretrained(tiny), build("plain", tiny, False)):
        with pytest.raises(PacklightError, match="savings takes what share_prefixes has been given"):
            savings(wrong)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"per_device_train_batch_size": 1}, "raise per_device_train_batch_size"),
        ({"neftune_noise_alpha": 5}, "has a forward hook"),
    ],
)
def test_a_run_that_saves_little_ends_with_one_line_of_advice(tiny, log, options, cause):
    share_prefixes(trainer := build("SFT", tiny, False, rows=ALIKE, **options)).train()
    (line,) = (line for line in log.messages if LITTLE in line)
    assert line == log.messages[-1] and "2 of 2 calls" in line and cause in line
    assert {entry["packlight/token_ratio"] for entry in trainer.state.log_history} == {1}


@pytest.mark.parametrize(
    "options", [{"packing": True}, {"padding_free": True}, {"packing": True, "padding_free": True}]
)
@pytest.mark.sampled(1)
def test_trls_packed_rows_share(tiny, options):
    limit = {"max_length": 400 if options.get("packing") else None}
    check_same_training("SFT", tiny, most=0.4, rows=ALIKE, gradient_checkpointing=True, **options, **limit)
