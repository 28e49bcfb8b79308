"""Calls and models for which a shared pass could give a plausible wrong number."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from datamodules import PreferenceDM
from packlight import Backbone, PacklightError, make_batch, share_prefixes
from tasks import DPO
from tests.backbone.test_any_trainer import SEQUENCES, load, shares
from tests.backbone.trainers import padded
from tests.helpers import fit, pairs, save_tiny

TARGETS = [[at > 0 for at in range(len(ids))] for ids in SEQUENCES]


def inputs(sequences=SEQUENCES, **options):
    return {name: value for name, value in padded(sequences, **options).items() if name != "labels"}


def alone(model, ids):
    logprobs = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, torch.tensor(ids[1:])[:, None]).sum()


@pytest.mark.parametrize(
    "is_frozen, loss",
    [
        (False, lambda output: output.hidden_states[-1].square().mean()),
        (False, lambda output: output.hidden_states[0].square().mean()),
        (False, lambda output: output.logits.square().mean()),
        (True, lambda output: output.logits.logsumexp(-1).mean()),
    ],
)
def test_a_loss_that_reads_padding_is_refused_and_a_masked_one_is_not(tokenizer, is_frozen, loss):
    model, call = share_prefixes(load(tokenizer, "llama", tie_word_embeddings=False)), inputs()
    model.model.requires_grad_(not is_frozen)
    with pytest.raises(PacklightError, match="outputs at padding"):
        loss(model(**call, output_hidden_states=True)).backward()
    (model(**call).logits.square().mean(-1) * call["attention_mask"]).sum().backward()
    assert model.lm_head.weight.grad.isfinite().all()


def test_a_head_of_ones_own_on_a_frozen_model_gets_stock_states_at_padding(tokenizer, log):
    stock = load(tokenizer, "llama").requires_grad_(False)
    model = share_prefixes(copy.deepcopy(stock))
    assert model.model(**inputs()).last_hidden_state.equal(stock.model(**inputs()).last_hidden_state)
    labelled = [own(**padded(SEQUENCES), output_hidden_states=True).hidden_states[-1] for own in (model, stock)]
    assert torch.equal(*labelled)
    assert "call it under torch.no_grad()" in log.text and "computes each shared prefix" not in log.text
    with torch.no_grad():
        model(**inputs())
    assert "computes each shared prefix" in log.text


@pytest.mark.parametrize("widths", [(90, 60, 42), (90, 48, 42), (42, 90, 48, 60)])
def test_dynamic_rope_goes_through_the_states_of_the_stock_model(tokenizer, widths):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    stock = load(tokenizer, "llama", rope_parameters=rope, max_position_embeddings=48)
    model = share_prefixes(copy.deepcopy(stock))
    for number, width in enumerate(widths):
        call = inputs([*SEQUENCES, list(range(200, 200 + width))], left=bool(number % 2))
        real = call["attention_mask"].bool()
        torch.testing.assert_close(model(**call).logits[real], stock(**call).logits[real], atol=1e-4, rtol=1e-4)


class Shifted(torch.nn.Sequential):
    def forward(self, hidden):
        return super().forward(hidden + torch.nn.functional.pad(hidden, (0, 0, 1, -1)))


def test_a_module_that_is_replaced_after_the_first_call_is_proven_anew(tokenizer):
    stock, batch = load(tokenizer, "llama"), make_batch(SEQUENCES, TARGETS)
    model = share_prefixes(copy.deepcopy(stock))
    model(**padded(SEQUENCES)), Backbone(model).logprobs(batch)
    for own in (stock, model):
        own.model.layers[0].mlp = Shifted(own.model.layers[0].mlp)
    torch.testing.assert_close(model(**padded(SEQUENCES)).loss, stock(**padded(SEQUENCES)).loss)
    torch.testing.assert_close(Backbone(model).logprobs(batch), torch.stack([alone(stock, ids) for ids in SEQUENCES]))


def test_a_backbone_forgets_an_earlier_calls_stretched_rope(tokenizer):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, ids = load(tokenizer, "llama", rope_parameters=rope, max_position_embeddings=48), list(range(200, 248))
    expected, batch = alone(model, ids).item(), make_batch([ids], [[at > 0 for at in range(48)]])
    for _ in range(2):
        assert Backbone(model).logprobs(batch).item() == pytest.approx(expected, rel=1e-5)
        model(torch.arange(100, 200)[None])


@pytest.mark.parametrize("through", ["share_prefixes", "Backbone"])
def test_a_gradient_penalty_is_refused(tiny, through):
    model = share_prefixes(AutoModelForCausalLM.from_pretrained(tiny)).train()
    is_call = through == "share_prefixes"
    loss = (
        model(**padded(SEQUENCES)).loss if is_call else Backbone(model).logprobs(make_batch(SEQUENCES, TARGETS)).sum()
    )
    with pytest.raises(PacklightError, match="create_graph=True"):
        torch.autograd.grad(loss, list(model.parameters()), create_graph=True)


def test_llama_4s_text_model_shares_and_trains(tokenizer):
    sizes = {"head_dim": 8, "intermediate_size_mlp": 64, "num_local_experts": 2}
    model = AutoModelForCausalLM.from_pretrained(name := save_tiny("llama4", tokenizer, "llama4_text", **sizes)).train()
    assert shares(model, padded(SEQUENCES))
    expected = torch.stack([alone(model, ids) for ids in SEQUENCES])
    torch.testing.assert_close(Backbone(model).logprobs(make_batch(SEQUENCES, TARGETS)), expected)
    fit(module := DPO(lora_rank=2), PreferenceDM(name, pairs(2)))
    assert not hasattr(module.backbone.model.lm_head, "lora_A")


def multimodal(family):
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 400, "initializer_range": 0.1}
    tower = {"hidden_size": 16, "intermediate_size": 16}
    torch.manual_seed(0)
    if family == "gemma3":
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=tower, mm_tokens_per_image=4, image_token_index=399
        )
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
        config = transformers.Qwen3VLConfig(text_config=text, vision_config=tower, image_token_id=399)
    return transformers.AutoModelForImageTextToText.from_config(config).train()


@pytest.mark.parametrize("family, name", [("gemma3", "token_type_ids"), ("qwen3_vl", "mm_token_type_ids")])
def test_plain_text_from_a_processor_shares_and_a_backbone_refuses_placeholders(family, name):
    model, call = multimodal(family), padded(SEQUENCES)
    assert shares(model, call | {name: torch.zeros_like(call["input_ids"])})
    with pytest.raises(PacklightError, match="placeholder for an image"):
        Backbone(model).logprobs(make_batch([[5, 399, 6]], [[False, False, True]]))


def test_token_types_that_a_model_embeds_are_not_dropped(tokenizer):
    call = padded(SEQUENCES)
    call["token_type_ids"] = torch.zeros_like(call["input_ids"])
    assert shares(load(tokenizer, "llama"), call) and not shares(load(tokenizer, "gpt2"), call)
