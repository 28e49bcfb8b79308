"""A user's model into which the `kernels` library has swapped kernels. Stand-ins take the place of the hub's."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import rotate_half

from datamodules import PreferenceDM
from packlight import exactness_proof, routes
from packlight.model_view import ModelView
from tasks import Backbone
from tests.helpers import distance, gradients, pairs, sequences_of, stock_logprobs

kernels = pytest.importorskip("kernels")


class SoundSilu(torch.nn.Module):
    def forward(self, input):
        self.calls = getattr(self, "calls", 0) + torch.is_grad_enabled()
        return input * input.sigmoid()


class SiluWithNoBackward(torch.nn.Module):
    def forward(self, input):
        return torch.nn.functional.silu(input.detach())


class SiluForInference(SiluWithNoBackward):
    has_backward = False


class RotaryInPlace(torch.nn.Module):
    """Autograd sees only the copies, so every weight gets a gradient, and some of those are wrong."""

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        copies = q.clone(), k.clone()
        for heads in (copy.data for copy in copies):
            heads.copy_(heads * cos.unsqueeze(1) + rotate_half(heads) * sin.unsqueeze(1))
        return copies


class Repository:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        if isinstance(self.layer, Exception):
            raise self.layer
        return self.layer


@pytest.fixture
def hub():
    """Gives a function that offers a kernel for the CPU, for the rest of the test."""
    with kernels.use_kernel_mapping({}):
        yield lambda name, layer: kernels.register_kernel_mapping({name: {"cpu": Repository(layer)}})


def batch_and_gradients(name):
    data, plain = (
        PreferenceDM(name, pairs(3), val_fraction=0, packing="shared"),
        AutoModelForCausalLM.from_pretrained(name),
    )
    (batch,) = data.train_dataloader()
    sum(stock_logprobs(plain, tokens).sum() for tokens in sequences_of(data, batch)).backward()
    return batch, gradients(plain)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "name, layer", [("SiLU", SiluWithNoBackward), ("SiLU", SiluForInference), ("rotary_pos_emb", RotaryInPlace)]
)
def test_a_kernel_with_no_backward_pass_does_not_spoil_the_gradients(tiny, hub, name, layer, training):
    batch, expected = batch_and_gradients(tiny)
    hub(name, layer)
    model = AutoModelForCausalLM.from_pretrained(tiny, use_kernels=True)
    model(torch.tensor([[5, 6, 7]])).logits.sum().backward()
    assert gradients(model).keys() != expected.keys() or layer is RotaryInPlace
    for _ in range(2):
        model.train(training)
        Backbone(model).logprobs(batch).sum().backward()
        assert distance(gradients(model), expected) < 1e-4
        model.train(not training)  # This swaps the kernels in again.


def test_a_sound_kernel_is_kept(tiny, hub):
    batch, expected = batch_and_gradients(tiny)
    hub("SiLU", SoundSilu)
    model = AutoModelForCausalLM.from_pretrained(tiny, use_kernels=True).train()
    Backbone(model).logprobs(batch).sum().backward()
    assert distance(gradients(model), expected) < 1e-4 and model.model.layers[1].mlp.act_fn.calls == 1


def test_the_proof_asks_the_hub_for_nothing_and_restores_modes_through_train(tiny, hub):
    class Watchful(torch.nn.Identity):
        def train(self, mode=True):
            self.told = mode
            return super().train(mode)

    model = AutoModelForCausalLM.from_pretrained(tiny, use_kernels=True)
    model.model.watchful = Watchful()
    model.train().model.layers[0].eval()
    modes = [module.training for module in model.modules()]
    hub("SiLU", ConnectionError("the hub is out of reach"))
    assert not exactness_proof.Proof(ModelView(model)).verdict("shared", 64).fault
    assert [module.training for module in model.modules()] == modes and model.model.watchful.told and model.use_kernels


@pytest.mark.parametrize("where", ["tree", "alone"])
def test_an_error_from_the_network_or_the_stock_model_is_no_verdict(tiny, monkeypatch, where):
    def fail(*args):
        raise ValueError("it could not be loaded") from ConnectionError() if where == "tree" else None

    model = AutoModelForCausalLM.from_pretrained(tiny).train()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="could not be loaded"):
        patch.setattr(routes, where, fail)
        exactness_proof.Proof(ModelView(model)).verdict("shared", 64)
    assert model.training and not exactness_proof.Proof(ModelView(model)).verdict("shared", 64).fault
