"""Images in the engine, against the stock model on one sequence at a time, with the stock processor's ids."""

import copy

import datasets
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM

from packlight import Backbone, PacklightError, images, make_batch, savings, share_prefixes
from tests.backbone.trainers import trained
from tests.helpers import distance, gradients, perturb
from tests.tiny_vlms import FAMILIES, build, picture

A, B, TALL = picture(0), picture(1), picture(2, 32, 96)
WHITE = [Image.new("RGB", size, "white") for size in ((64, 32), (32, 64))]
PROMPTS = [[A, "What?"], [B, "What?"], [A, TALL, "Both?"], [A, B, "Both?"], ["See ", A, "Well?"], ["No image"]]
PROMPTS += [[white, "Shape?"] for white in WHITE]
ROWS = [(prompt, answer) for answer in ("A cat.", "A cat, asleep.") for prompt in PROMPTS]


def processed(processor, rows, **options):
    def text(prompt):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in prompt]
        return processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)

    pictures = [[part for part in prompt if not isinstance(part, str)] for prompt, _ in rows]
    texts = [text(prompt) + answer for prompt, answer in rows]
    given = {"images": pictures if any(pictures) else None, "add_special_tokens": False, "return_tensors": "pt"}
    return dict(processor(text=texts, padding=True, **given, **options))


def answers_logprobs(model, call, rows):
    """The summed log-prob of each row's answer, whose characters are a token each."""
    call = {name: value.to(model.device) for name, value in call.items()}
    logprobs = model(**call, use_cache=False).logits[:, :-1].float().log_softmax(-1)
    taken = logprobs.gather(2, call["input_ids"][:, 1:, None])[..., 0]
    real = call["attention_mask"][:, 1:].bool()
    return torch.stack([taken[at][real[at]][-len(answer) :].sum() for at, (_, answer) in enumerate(rows)])


def one_at_a_time(model, processor, rows):
    return torch.cat([answers_logprobs(model, processed(processor, [row]), [row]) for row in rows])


def batch_of(processor, rows, packing="shared"):
    calls = [processed(processor, [row]) for row in rows]
    ids = [call["input_ids"][0] for call in calls]
    targets = [torch.arange(len(own)) >= len(own) - len(answer) for own, (_, answer) in zip(ids, rows, strict=True)]
    return make_batch(ids, targets, packing, images=calls)


def with_gradients(model, logprobs):
    (logprobs * torch.linspace(-1, 2, len(logprobs), device=logprobs.device)).sum().backward()
    return logprobs.detach(), gradients(model)


def assert_same(got, expected):
    torch.testing.assert_close(got[0], expected[0], atol=2e-4, rtol=1e-5)
    of_tower = [{name: value for name, value in own[1].items() if "vis" in name} for own in (got, expected)]
    assert distance(got[1], expected[1]) < 1e-4 and distance(*of_tower) < 1e-4


def count_encoded(model, monkeypatch):
    """A list that gets the tokens of each call of the tower that has a gradient."""
    counts, body = (
        [],
        next(module for module in model.modules() if type(module).__name__.endswith("ConditionalGeneration")).model,
    )
    stock = body.get_image_features

    def counting(*args, **kwargs):
        output = stock(*args, **kwargs)
        counts.append(sum(part.shape[:-1].numel() for part in output.pooler_output) * torch.is_grad_enabled())
        return output

    monkeypatch.setattr(body, "get_image_features", counting, raising=False)
    return counts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["whole", "lora"])
@pytest.mark.sampled(2)
def test_each_image_is_encoded_once_and_the_results_are_stock(family, kind, monkeypatch, log):
    model, processor = build(family)
    if kind == "lora":
        perturb(model := get_peft_model(model, LoraConfig(target_modules="all-linear")))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    counts = count_encoded(model.train(), monkeypatch)
    expected, stock_tokens = with_gradients(model, one_at_a_time(model, processor, ROWS)), sum(counts)
    for packing, limit in (("shared", None), ("padded", None), ("packed", 150)):
        counts.clear()
        logprobs = Backbone(model, forward_tokens=limit).logprobs(batch_of(processor, ROWS, packing))
        assert_same(with_gradients(model, logprobs), expected)
        assert limit or 0 < sum(counts) < stock_tokens / 3
    share_prefixes(model)
    for side in ("right", "left"):
        counts.clear()
        call = processed(processor, ROWS, padding_side=side)
        assert_same(with_gradients(model, answers_logprobs(model, call, ROWS)), expected)
        assert 0 < sum(counts) < stock_tokens / 3
    assert not savings(model).stock_calls and savings(model).token_ratio > 2 and "one at a time" not in log.text


def test_gemma_3_without_token_types_stays_causal_as_the_stock_model_does():
    model, processor = build("gemma3")
    call = processed(processor, ROWS)
    marked = answers_logprobs(model.train(), call, ROWS)
    del call["token_type_ids"]
    expected = with_gradients(model, answers_logprobs(model, call, ROWS))
    assert_same(with_gradients(model, answers_logprobs(share_prefixes(model), call, ROWS)), expected)
    assert savings(model).shared_calls == 1 and not torch.allclose(marked, expected[0], atol=1e-3)


@pytest.mark.parametrize(
    "family, name, broken",
    [
        ("qwen3_vl", "_rotary_positions", lambda self, host: host["position_ids"]),
        ("gemma3", "_block", lambda self, host, paths, start, number: images.Block(0, 1, paths.keys[:1])),
        ("llava", "_encoded", lambda self, numbers: {}["a family with other outputs"]),
    ],
)
@pytest.mark.sampled(1)
def test_a_family_that_fails_the_proof_runs_the_stock_code(family, name, broken, monkeypatch, log):
    model, processor = build(family)
    monkeypatch.setattr(images.Images, name, broken)
    expected = with_gradients(model.train(), one_at_a_time(model, processor, ROWS))
    assert_same(with_gradients(model, Backbone(model).logprobs(batch_of(processor, ROWS))), expected)
    call = processed(processor, ROWS, padding_side="right")
    assert_same(with_gradients(model, answers_logprobs(share_prefixes(model), call, ROWS)), expected)
    assert "one at a time" in log.text and "because they have images, and" in log.text


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_ids_that_do_not_fit_their_images_are_refused(family, tiny):
    model, processor = build(family)
    call = processed(processor, ROWS[:1])
    ids, place = call["input_ids"][0], int((call["input_ids"][0] == model.config.image_token_id).nonzero()[0])
    for wrong, given, message in [
        (ids[: place + 2], [call], "do not (fit the images|match)"),
        (ids[:place], [call], "do not fit the images"),
        (ids, [None], "no pixels for it"),
        (ids, [], "an entry of `images` for each sequence"),
    ]:
        with pytest.raises((PacklightError, ValueError), match=message):
            Backbone(model).logprobs(make_batch([wrong], [torch.arange(len(wrong)) > 1], images=given))
    with pytest.raises(PacklightError, match="AutoModelForImageTextToText"):
        Backbone(AutoModelForCausalLM.from_pretrained(tiny)).logprobs(batch_of(processor, ROWS[:1]))
    assert Backbone(model).logprobs(batch_of(processor, ROWS[:1])).item() == pytest.approx(
        one_at_a_time(model, processor, ROWS[:1]).item(), abs=1e-3
    )


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
@pytest.mark.sampled(1)
def test_trls_dpo_keeps_its_gradients_on_images(family):
    import trl

    model, processor = build(family)
    rows = [
        {"images": [image], "prompt": [{"role": "user", "content": "What is this?"}]}
        | {side: [{"role": "assistant", "content": text}] for side, text in (("chosen", "A cat."), ("rejected", "No"))}
        for image in (A, B, TALL, A)
    ]
    options = {"use_cpu": True, "bf16": False, "report_to": [], "logging_steps": 1, "save_strategy": "no"}
    options |= {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "max_length": None}
    runs = []
    for is_shared in (False, True):
        models = copy.deepcopy(model), copy.deepcopy(model)
        data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": processor}
        runs.append(trained(trainer := trl.DPOTrainer(*models, trl.DPOConfig("out", **options), **data), is_shared))
    assert max(map(distance, runs[1][1], runs[0][1])) < 1e-4
    assert (savings(trainer).shared_calls, savings(trainer).stock_calls) == (4, 0)
