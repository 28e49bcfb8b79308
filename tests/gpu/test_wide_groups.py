"""Widely shared keys are read in place, and a model may be split over two devices."""

import copy

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from packlight import Backbone, cuda_attention, make_batch, share_prefixes
from packlight.attention import Paths, tree_attention
from packlight.batch_helpers import to_device
from packlight.layouts import arrange
from tests.gpu.devices import IS_REAL, model, needs_gpu
from tests.helpers import distance, gradients
from tests.meters import Calls, Waits

pytestmark = needs_gpu


class Keys(Calls):
    def note(self, name, args, kwargs, result):
        self.calls["keys"] += len(args[1]) if name in ("_flash_attention_forward", "_varlen_attn") else 0


def tree(*levels):
    """Each level is a number of branches and their length. The last level's tokens are the targets."""
    rng, sequences = np.random.default_rng(0), [[]]
    for count, length in levels:
        sequences = [
            [*ids, 5 + at, *rng.integers(5, 60, length - 1).tolist()] for ids in sequences for at in range(count)
        ]
    return sequences, [[at >= len(ids) - levels[-1][1] for at in range(len(ids))] for ids in sequences]


def loaded(family="llama", **options):
    return AutoModelForCausalLM.from_pretrained(
        model(family, max_position_embeddings=1024, **options), use_kernels=False
    ).train()


def stock_gradients(stock, ids, targets):
    ids, targets = torch.tensor(ids), torch.tensor(targets)
    logprobs = stock(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    logprobs[targets[:, 1:]].sum().backward()
    return gradients(stock)


def on_cpu(found):
    return {name: value.cpu() for name, value in found.items()}


@pytest.mark.parametrize(
    "levels", [[(1, 300), (32, 10)], [(1, 200), (3, 90), (2, 40), (6, 5)]], ids=["group", "levels"]
)
@pytest.mark.parametrize("way", ["plain", "checkpointed", "in parts", "share_prefixes"])
def test_the_kernel_gets_few_keys_for_each_token_and_the_gradients_are_stock(levels, way):
    stock, (ids, targets) = loaded(), tree(*levels)
    ours, batch = copy.deepcopy(stock).cuda(), make_batch(ids, targets)
    if way == "checkpointed":
        ours.gradient_checkpointing_enable({"use_reentrant": False})

    def loss():
        if way != "share_prefixes":
            return Backbone(ours, forward_tokens=400 * (way == "in parts")).logprobs(batch).sum()
        given = torch.tensor(ids).cuda()
        labels = torch.tensor(ids).masked_fill(~torch.tensor(targets), -100).cuda()
        return -share_prefixes(ours)(given, labels=labels).loss * np.sum(targets)

    with torch.autocast("cuda", torch.bfloat16):
        loss()
        computed, embeddings = [], ours.model.embed_tokens
        embeddings.forward = lambda ids, run=embeddings.forward: computed.append(ids.numel()) or run(ids)
        with Keys() as meter:
            total = loss()
    total.backward()
    assert 1 < meter.calls["keys"] / (sum(computed) * stock.config.num_hidden_layers) <= 2
    assert (
        sum(computed) < np.size(ids) / 5
        and distance(on_cpu(gradients(ours)), stock_gradients(stock, ids, targets)) < 0.03
    )


def test_any_tree_gives_the_attention_of_gathered_keys():
    pieces = st.lists(st.sampled_from([[5], [6], [7, 8, 9], list(range(10, 45))]), min_size=1, max_size=5)

    @settings(max_examples=25)
    @given(st.lists(pieces, min_size=4, max_size=14), st.sampled_from([1, 16]))
    def check(rows, multiple):
        sequences = [np.int32([1] * 300 + [token for piece in row for token in piece]) for row in rows]
        arranged = arrange(sequences, "shared", multiple=multiple)
        paths, generator = to_device(arranged.inputs["paths"], torch.device("cuda")), torch.Generator().manual_seed(0)
        *heads, gradient = (torch.randn(1, n, arranged.shape[1], 16, generator=generator).cuda() for n in (4, 2, 2, 4))
        found = []
        for dtype, fused in ((torch.float32, False), (torch.bfloat16, True)):
            given = [tensor.bfloat16().to(dtype).requires_grad_() for tensor in heads]
            with Keys() as meter:
                output = tree_attention(None, *given, None, paths=Paths(**paths, fused=fused, in_place=fused))[0]
            found.append(
                dict(enumerate([output, *torch.autograd.grad(output, given, gradient.transpose(1, 2).to(dtype))]))
            )
        assert distance(on_cpu(found[1]), on_cpu(found[0])) < 0.02
        if meter.calls["_flash_attention_forward"]:  # Other trees are gathered, because that copies less.
            keys_per_slot.append(meter.calls["keys"] / arranged.shape[1])

    keys_per_slot = []
    check()
    assert len(keys_per_slot) > 8 and max(keys_per_slot) <= 2


def test_pairs_take_one_call_for_each_layer_and_a_group_does_not_wait():
    ours = Backbone(loaded().cuda())
    for levels, name, calls in (
        ([(4, 60), (2, 5)], "_varlen_attn", 1),
        ([(4, 60), (8, 5)], "_flash_attention_forward", 2),
    ):
        with torch.autocast("cuda", torch.bfloat16):
            ours.logprobs(make_batch(*tree(*levels)))
            with Waits() as meter:
                ours.logprobs(make_batch(*tree(*levels)))
        assert meter.calls[name] == calls * ours.model.config.num_hidden_layers and not meter.waits


@pytest.mark.parametrize("fault", ["a wrong result", "an error"])
def test_keys_are_gathered_if_reading_in_place_fails_its_check(monkeypatch, log, fault):
    def put(values, slots, new):
        if fault == "an error":
            raise RuntimeError("This operator has changed.")

    monkeypatch.setattr(cuda_attention, "_put", put)
    stock, (ids, targets) = loaded(), tree((1, 100), (8, 5))
    ours = copy.deepcopy(stock).cuda()
    with torch.autocast("cuda", torch.bfloat16), Keys() as meter:
        total = Backbone(ours).logprobs(make_batch(ids, targets)).sum()
    total.backward()
    assert "Shared keys are copied for each sequence" in log.text and meter.calls["_varlen_attn"]
    assert distance(on_cpu(gradients(ours)), stock_gradients(stock, ids, targets)) < 0.03


@pytest.mark.skipif(IS_REAL and torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["untied", "tied", "classifier", "lfm2", "gemma2", "mistral"])
def test_a_model_that_is_split_over_two_devices_shares(log, kind, dtype):
    family = kind if kind in ("lfm2", "gemma2", "mistral") else "llama"
    auto = AutoModelForSequenceClassification if kind == "classifier" else AutoModelForCausalLM
    stock = auto.from_pretrained(model(family, tie_word_embeddings=kind == "tied"), use_kernels=False).train()
    ids, targets = tree((1, 40), (8, 4))
    places = {f"model.{name}": int("norm" in name) for name, _ in stock.model.named_children() if name != "layers"}
    places |= {f"model.layers.{at}": min(at, 1) for at in range(len(stock.model.layers))}
    ours = dispatch_model(
        copy.deepcopy(stock).to(dtype), places | {[*dict(stock.named_children())][-1]: int(kind != "tied")}
    )
    labels = torch.arange(8) % 2 if kind == "classifier" else torch.tensor(ids)
    expected = stock(torch.tensor(ids), labels=labels)
    expected.loss.backward()
    got = share_prefixes(ours)(torch.tensor(ids).cuda(), labels=labels.cuda())
    got.loss.backward()
    bound = 1e-4 if dtype == torch.float32 else 0.05
    assert "computes each shared prefix once" in log.text and "without prefix sharing" not in log.text
    assert distance(on_cpu(gradients(ours)), gradients(stock)) < bound
    if kind != "classifier":
        found = Backbone(ours).logprobs(make_batch(ids, targets))
        found.sum().backward()
        assert (
            found.device == ours.device
            and distance(on_cpu(gradients(ours)), stock_gradients(stock, ids, targets)) < bound
        )
