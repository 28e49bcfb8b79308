"""The layout never changes the result: every way of running a batch against stock forwards of single sequences."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

from datamodules import PacklightError, PreferenceDM
from packlight import head_outputs
from tasks import DPO, RewardModel
from tests.families import FAMILIES
from tests.helpers import (
    GPT2,
    LAYOUTS,
    distance,
    examples,
    fit,
    pairs,
    predict,
    save_tiny,
    stock_logprobs,
    with_own_head,
)


def compare_with_stock(folder, **options):
    """One DPO step with an NLL term, so that neither the loss nor the gradient is trivial."""
    rows = [{**row, "chosen_logprob": -50.0 - i, "rejected_logprob": -52.0} for i, row in enumerate(pairs(6))]
    found, data = examples(PreferenceDM, rows, model_name=folder, stored_logprobs="use", **options)
    stock = AutoModelForCausalLM.from_pretrained(folder)
    chosen, rejected = ([stock_logprobs(stock, example.sequences[side]) for example in found] for side in (0, 1))
    sums = [torch.stack([own.sum() for own in side]) for side in (chosen, rejected)]
    gap = sums[0] - sums[1] - torch.tensor([row["chosen_logprob"] - row["rejected_logprob"] for row in rows])
    loss = (-F.logsigmoid(0.1 * gap) - 0.5 * torch.stack([own.mean() for own in chosen])).mean()
    loss.backward()

    results = predict(DPO(), PreferenceDM(folder, predict_data=rows, **options))
    for side, expected in zip(("chosen", "rejected"), sums, strict=True):
        assert [result[f"{side}_logprob"] for result in results] == pytest.approx(expected.tolist(), rel=1e-5)
    watch = fit(DPO(nll_weight=0.5), data)
    assert watch.losses == pytest.approx([loss.item()], rel=1e-5)
    gradients = {f"backbone.model.{name}": p.grad for name, p in stock.named_parameters() if p.grad is not None}
    assert distance(watch.gradients, gradients) < 1e-4
    return watch.batches[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"padding_side": "left", "pad_to_multiple_of": 16}], ids=["plain", "left16"])
def test_every_layout_equals_stock(tiny, layout, options):
    batch = compare_with_stock(tiny, packing=layout, **options)
    assert batch["position_ids"].shape[1] % options.get("pad_to_multiple_of", 1) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_is_exact_for_every_family(tmp_path, tokenizer, family, log):
    route, options = FAMILIES[family]
    batch = compare_with_stock(save_tiny(tmp_path / "model", tokenizer, family.split()[0], **options))
    assert ("shared_ids" in batch) == (route != "padded")
    assert ("get whole sequences" in log.text) == (route == "tokenwise")
    assert ("Not using the shared layout: " in log.text) == (route == "padded")


@pytest.mark.parametrize("family", ["jamba", "mamba", "gemma2"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_model_that_the_tree_would_get_wrong_is_found_in_any_precision(tmp_path, tokenizer, family, precision, log):
    folder = save_tiny(tmp_path / "model", tokenizer, family, **{**FAMILIES[family][1], "initializer_range": 0.02})
    fit(DPO(), PreferenceDM(folder, pairs(4), packing="packed"), precision=precision)
    assert "Using the packed layout. Layers that mix tokens get whole sequences" in log.text


def test_an_explicit_layout_that_is_not_exact_is_refused(tokenizer):
    folder = save_tiny("model", tokenizer, "phi3", **FAMILIES["phi3 longrope"][1])
    with pytest.raises(PacklightError, match="'packed' is not exact"):
        fit(DPO(), PreferenceDM(folder, pairs(4), packing="packed"))


def test_the_steps_of_a_model_that_pads_again_are_those_of_a_padded_layout(tokenizer):
    folder = save_tiny("model", tokenizer, "bloom", num_hidden_layers=1)

    def steps(packing, **size):
        return fit(RewardModel(), PreferenceDM(folder, pairs(12), packing=packing, val_fraction=0, **size)).rows

    for size in ({"batch_size": 4}, {"max_tokens": 600}):
        assert steps("auto", **size) == steps("bucketed", **size) != steps("shared", **size) == steps("padded", **size)


def test_a_head_that_the_shortcut_gets_wrong_runs_the_stock_way(tmp_path, tokenizer, monkeypatch, log):
    monkeypatch.setattr(head_outputs, "_scaled", lambda config, logits: logits)
    compare_with_stock(save_tiny(tmp_path / "model", tokenizer, "granite", logits_scaling=4.0))
    assert "one at a time" in log.text


def test_the_projection_runs_in_chunks_on_targets_only(tiny, monkeypatch):
    monkeypatch.setitem(head_outputs._CHUNK_LOGITS, "cpu", 2000 * 16)
    heights = []
    scored = head_outputs.score_targets
    monkeypatch.setattr(
        head_outputs, "score_targets", lambda logits, *a: heights.append(len(logits)) or scored(logits, *a)
    )
    batch = compare_with_stock(tiny)
    assert max(heights) <= 16 < len(batch["target_ids"]) < batch["shared_ids"].numel()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rewards_are_read_at_a_recorded_index_when_pad_is_eos(tiny, layout):
    rows = [{"prompt": "q<|im_end|>", "chosen": "a", "rejected": "b"}, *pairs(3)]
    found, data = examples(PreferenceDM, rows, "predict", model_name=tiny, packing=layout, chat_template="none")
    module = with_own_head(RewardModel(tiny))
    results = predict(module, data)
    model = module.backbone.model
    for result, example in zip(results, found, strict=True):
        hidden = [model.model(torch.tensor([t.ids.tolist()])).last_hidden_state[0, -1] for t in example.sequences]
        expected = [model.score(own).item() for own in hidden]
        assert [result["chosen_reward"], result["rejected_reward"]] == pytest.approx(expected, abs=1e-5)
    assert abs(results[0]["chosen_reward"] - results[0]["rejected_reward"]) > 1e-3


def test_a_tokenizer_without_template_or_pad_token(tmp_path):
    compare_with_stock(save_tiny(tmp_path / "model", AutoTokenizer.from_pretrained(GPT2), "gpt2"))


def test_an_encoder_pads_under_auto_and_never_shares(encoder):
    assert "attention_mask" in fit(RewardModel(), PreferenceDM(encoder, pairs(8))).batches[0]
    with pytest.raises(PacklightError, match="encoder"):
        fit(RewardModel(), PreferenceDM(encoder, pairs(8), packing="shared"))
    with pytest.raises(PacklightError, match="decoder-only"):
        fit(DPO(), PreferenceDM(encoder, pairs(8)))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_every_trained_weight_of_a_model_with_a_vision_tower_gets_a_gradient(tokenizer, lora_rank):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    text = {**sizes, "vocab_size": len(tokenizer), "head_dim": 8}
    config = Gemma3Config(
        text_config=text, vision_config={**sizes, "image_size": 32, "patch_size": 8}, mm_tokens_per_image=4
    )
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    module = DPO(lora_rank=lora_rank)
    gradients = fit(module, PreferenceDM("model", pairs(4))).gradients
    assert gradients.keys() == {name for name, parameter in module.named_parameters() if parameter.requires_grad}
