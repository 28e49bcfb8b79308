"""Batches of token ids that the caller holds, and log-probs with a temperature and an entropy."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from datamodules import PacklightError, make_batch
from packlight import head_outputs
from tasks import Backbone
from tests.helpers import LAYOUTS, distance, gradients

IDS = [[90, 91, 92, 93, 94], [10, 11, 12], [90, 91, 92, 50], [10, 11], [90, 91, 92, 93, 94], [7]]
TARGETS = [[0, 0, 1, 0, 1], [0, 1, 1], [0, 1, 1, 1], [0, 0], [0, 0, 0, 1, 1], [0]]


@pytest.mark.parametrize("packing", LAYOUTS)
@pytest.mark.parametrize("forward_tokens", [None, 6])
def test_logprobs_entropies_and_gradients_are_the_stock_ones_in_input_order(tiny, packing, forward_tokens, monkeypatch):
    model, expected = AutoModelForCausalLM.from_pretrained(tiny), []
    for ids, targets in zip(map(torch.tensor, IDS), map(torch.tensor, TARGETS), strict=True):
        logprobs = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(1)
        both = torch.stack([logprobs.gather(1, ids[1:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)])
        expected.append(both[:, targets[1:].bool()])
    expected = torch.cat(expected, 1)
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    (expected * weights).sum().backward()
    theirs = gradients(model)

    monkeypatch.setitem(head_outputs._CHUNK_LOGITS, "cpu", 4 * model.config.vocab_size)
    backbone, batch = Backbone(model, forward_tokens=forward_tokens), make_batch(IDS, TARGETS, packing=packing)
    got = torch.stack(backbone.token_logprobs_and_entropy(batch, temperature=0.7))
    (got * weights).sum().backward()
    assert torch.allclose(got, expected, atol=1e-5) and distance(gradients(model), theirs) < 1e-4
    assert torch.allclose(backbone.token_logprobs(batch, temperature=0.7), expected[0], atol=1e-5)
    with pytest.raises(PacklightError, match="temperature above 0"):
        backbone.token_logprobs(batch, temperature=0)


def test_tensors_give_the_batch_that_lists_give():
    ids, targets = [IDS[0], IDS[4]], [TARGETS[0], TARGETS[4]]
    for given in (torch.tensor, lambda rows: list(map(torch.tensor, rows))):
        batch = make_batch(given(ids), given([list(map(bool, row)) for row in targets]))
        assert batch["shared_ids"].tolist() == [IDS[0]] and batch["target_ids"].tolist() == [92, 94, 93, 94]


@pytest.mark.parametrize(
    "ids, targets, message",
    [
        ([[1, 2], [3, 4]], [[0, 1]], "`ids` has 2 and `targets` has 1"),
        ([], [], "at least one sequence"),
        ([[1, 2], []], [[0, 1], []], "sequence 1 .* is empty"),
        ([[1, 2], [3, 4, 5]], [[0, 1], [0, 1]], "sequence 1 .* 3 ids, but .* 2 entries"),
        ([[1, 2], [3, 4]], [[0, 1], [1, 1]], "sequence 1 .* first token is a target"),
        ([[1, 2]], [[-100, 2]], "sequence 0 .* True or False"),
        ([[1, -100]], [[0, 1]], "sequence 0 .* whole numbers"),
        ([1, 2], [0, 1], "sequence 0 .* one flat list"),
    ],
)
def test_a_bad_sequence_is_named(ids, targets, message):
    with pytest.raises(PacklightError, match=message):
        make_batch(ids, targets)
