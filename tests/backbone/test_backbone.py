"""`Backbone` on stock models that a user has loaded: right on any batch, and harmless to the model."""

import copy
import pickle
from functools import cache, partial

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaForCausalLM,
)

from datamodules import Collator, CriticDM, Example, Needs, PacklightError, PreferenceDM, TaskDataset, Tokens
from packlight import compiling, exactness_proof, routes
from packlight.batch_helpers import move_batch, repadded
from packlight.batches import Padding
from packlight.model_view import ModelView
from tasks import Backbone
from tasks.weights.loading import remove_dropout
from tests.families import FAMILIES
from tests.helpers import (
    BERT,
    LAYOUTS,
    distance,
    gradients,
    pairs,
    perturb,
    sample,
    save_tiny,
    sequences_of,
    stock_logprobs,
)

ROWS = [*pairs(3), {**pairs(1)[0], "chosen": "another reply to the first prompt " * 4}]
FORMS = [{"packing": layout} for layout in ("shared", "packed", "padded")]
FORMS += [{"packing": "padded", "padding_side": "left"}, {"packing": "shared", "pad_to_multiple_of": 64}]
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}
DECODERS = {**FAMILIES, "llama dynamic": ("padded", {**DYNAMIC_ROPE, "max_position_embeddings": 64})}


def batch_of(name, **options):
    data = PreferenceDM(name, ROWS, val_fraction=0, max_length=256, **options)
    batch = data.collator("train")(list(data.dataset("train")))
    return batch, sequences_of(data, batch)


def weighed(values):
    """A number whose gradient would change if any value were in another place."""
    return (values.flatten() * torch.linspace(-1, 2, values.numel())).sum()


def assert_right(model, name, method, stock_answer, forms=FORMS, **options):
    expected = torch.cat([stock_answer(tokens) for tokens in batch_of(name)[1]])
    weighed(expected).backward()
    expected_gradients = gradients(model)
    for form in forms:
        got = getattr(Backbone(model, **options), method)(batch_of(name, **form)[0])
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5, msg=lambda text, form=form: f"{form}: {text}")
        weighed(got).backward()
        assert distance(gradients(model), expected_gradients) < 1e-4, form


def last_token_score(model, tokens):
    return model.score(model.base_model(torch.tensor([tokens.ids.tolist()]), use_cache=False).last_hidden_state[:, -1])


@pytest.mark.parametrize("family", DECODERS)
def test_every_family_gives_stock_logprobs_and_scores_on_every_layout(tiny, tokenizer, family, log):
    route, options = DECODERS[family]
    folder = save_tiny("model", tokenizer, family.split()[0], **options)
    model = AutoModelForCausalLM.from_pretrained(folder)

    def stock_answer(tokens):
        model(torch.tensor([[5]]), use_cache=False)  # This resets dynamic RoPE, which remembers longer sequences.
        return stock_logprobs(model, tokens)

    assert_right(model, tiny, "token_logprobs", stock_answer)
    assert ("runs shared batches padded" in log.text) == (route == "padded")
    if type(model.config) in AutoModelForSequenceClassification._model_mapping and "dynamic" not in family:
        model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
        assert_right(model, tiny, "scores", lambda tokens: last_token_score(model, tokens), FORMS[:1])


@pytest.mark.parametrize("kind", ["distilbert", "bert", "roberta", "modernbert"])
def test_encoders_give_stock_scores_on_every_layout(encoder, kind):
    tokenizer = AutoTokenizer.from_pretrained(BERT)
    folder = encoder if kind == "distilbert" else save_tiny("model", tokenizer, kind, num_key_value_heads="unset")
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=2)
    assert_right(model, encoder, "scores", lambda tokens: model(torch.tensor([tokens.ids.tolist()])).logits)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear"),
        peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], use_dora=True),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "dora on the head", "ia3", "prompt tuning", "prefix tuning"],
)
def test_peft_models_give_the_logprobs_of_their_own_forward(tiny, config):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config)
    Backbone(model).logprobs(batch_of(tiny, packing="shared")[0])  # The proof sees adapters that change nothing yet.
    perturb(model, 0.1)
    assert_right(model, tiny, "token_logprobs", lambda tokens: stock_logprobs(model, tokens), FORMS[:3])


def test_a_forward_method_of_ones_own_is_not_bypassed(tiny):
    class Tempered(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits * self.temperature
            return output

    model = Tempered.from_pretrained(tiny)
    model.temperature = torch.nn.Parameter(torch.ones(()))
    assert_right(model, tiny, "token_logprobs", lambda tokens: stock_logprobs(model, tokens), FORMS[:1])


def test_a_peft_classifier_uses_its_trained_head(tiny):
    model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1, pad_token_id=0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    perturb(model, 0.1)
    assert_right(model, tiny, "scores", lambda tokens: model(torch.tensor([tokens.ids.tolist()])).logits)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "torch's wrapper", "torch's hooks"])
def test_recomputed_layers_run_as_they_did_in_their_own_forward_pass(tiny, tokenizer, kind, family):
    """One backward pass goes through a shared batch and through a stock call that came after it."""
    folder = save_tiny("model", tokenizer, family, **FAMILIES[family][1])
    attention = "eager" if family == "gemma2" else "sdpa"  # SDPA cannot cap Gemma 2's attention.
    model = AutoModelForCausalLM.from_pretrained(folder, use_cache=False, attn_implementation=attention).train()
    batch, sequences = batch_of(tiny, packing="shared")
    extra = torch.tensor([[5, 6, 7, 8]])
    (sum(stock_logprobs(model, tokens).sum() for tokens in sequences) + model(extra, labels=extra).loss).backward()
    expected = list(gradients(model).values())
    if kind == "torch's wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    elif kind == "torch's hooks":
        for layer in model.model.layers:
            checkpoint(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    for _ in range(2):
        (Backbone(model).logprobs(batch).sum() + model(extra, labels=extra).loss).backward()
        assert distance(dict(enumerate(gradients(model).values())), dict(enumerate(expected))) < 1e-4
        assert model.config._attn_implementation == attention


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_model_is_stock_between_passes(tiny, attention):
    model = AutoModelForCausalLM.from_pretrained(tiny, attn_implementation=attention)
    model.model.layers[0].train()
    untouched, backbone = copy.deepcopy(model), Backbone(model)
    prompts = {"input_ids": torch.tensor([[2, 2, 5], [7, 8, 9]]), "attention_mask": torch.tensor([[0, 0, 1], [1] * 3])}
    batch = batch_of(tiny, packing="shared")[0]
    loss = backbone.logprobs(batch).sum()
    with pytest.raises(IndexError):
        backbone.logprobs({**batch, "shared_ids": batch["shared_ids"] + 10**6})
    for _ in ("before the backward pass", "after it"):
        assert backbone.model is model and torch.equal(model(**prompts).logits, untouched(**prompts).logits)
        assert torch.equal(*(own.generate(**prompts, max_new_tokens=4) for own in (model, untouched)))
        loss.backward(retain_graph=True)
    assert [module.training for module in model.modules()] == [module.training for module in untouched.modules()]
    assert torch.equal(pickle.loads(pickle.dumps(backbone))(batch), backbone.logprobs(batch))


def test_a_first_step_under_autocast_gives_every_weight_a_gradient(tiny):
    """The proof runs inside that step with no gradients, and autocast would reuse the weights that it cast then."""
    model = AutoModelForCausalLM.from_pretrained(tiny)
    batch, sequences = batch_of(tiny, packing="shared")
    sum(stock_logprobs(model, tokens).sum() for tokens in sequences).backward()
    expected = gradients(model)
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = Backbone(model).logprobs(batch)
    logprobs.sum().backward()
    assert logprobs.dtype == torch.float32 and 1e-4 < distance(gradients(model), expected) < 0.05


def test_the_proof_runs_once_for_each_model_and_precision(tiny, monkeypatch):
    probes, verdict = [], exactness_proof._Probe.verdict
    monkeypatch.setattr(
        exactness_proof._Probe, "verdict", lambda self, form: probes.append(form) or verdict(self, form)
    )
    model, batch = AutoModelForCausalLM.from_pretrained(tiny), batch_of(tiny, packing="shared")[0]
    state = torch.get_rng_state()
    for dtype in (torch.float32, torch.float32, torch.bfloat16):
        Backbone(model.to(dtype)).logprobs(batch)
    assert probes == ["shared", "shared"] and torch.equal(state, torch.get_rng_state())


def test_a_shared_batch_computes_each_distinct_token_once(tiny):
    model, (batch, sequences) = AutoModelForCausalLM.from_pretrained(tiny), batch_of(tiny, packing="shared")
    sizes = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda module, inputs: sizes.append(inputs[0].shape[:2]))
    Backbone(model).logprobs(batch)
    assert sizes[-1] == (1, len({tuple(t.ids[: end + 1]) for t in sequences for end in range(len(t))}))


@pytest.mark.parametrize("family", [name for name, (route, _) in FAMILIES.items() if route == "tokenwise"])
def test_the_tokenwise_route_computes_each_distinct_token_once_under_checkpointing(tiny, tokenizer, family):
    model = AutoModelForCausalLM.from_pretrained(save_tiny("model", tokenizer, family, **FAMILIES[family][1])).train()
    remove_dropout(model)  # PhiMoE's router is random in training.
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_right(model, tiny, "token_logprobs", lambda tokens: stock_logprobs(model, tokens), FORMS[:1])

    (batch, sequences), counts = batch_of(tiny, packing="shared"), []
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda module, inputs, output: counts.append(inputs[0].shape[:-1].numel()))
    loss = Backbone(model).logprobs(batch).sum()
    forward_calls = len(counts)
    loss.backward()
    assert len(counts) > forward_calls
    assert set(counts) == {len({tuple(t.ids[: end + 1]) for t in sequences for end in range(len(t))})}


def test_adapters_take_the_tokenwise_route_too(tiny, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(save_tiny("model", tokenizer, "jamba", **FAMILIES["jamba"][1]))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    perturb(model, 0.1)
    assert_right(model, tiny, "token_logprobs", lambda tokens: stock_logprobs(model, tokens), FORMS[:1])


def test_a_decoder_that_looks_ahead_shares_nothing(tiny, tokenizer, log):
    options = {**FAMILIES["gemma3_text"][1], "use_bidirectional_attention": True}
    model = AutoModelForCausalLM.from_pretrained(save_tiny("model", tokenizer, "gemma3_text", **options))
    assert_right(model, tiny, "token_logprobs", lambda tokens: stock_logprobs(model, tokens), FORMS[:1])
    assert "runs shared batches padded" in log.text


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "jamba"])
@pytest.mark.parametrize("limit", [1, 150])
@pytest.mark.sampled(2)
def test_a_batch_above_forward_tokens_runs_in_parts_with_the_same_results(tiny, tokenizer, family, limit):
    model = AutoModelForCausalLM.from_pretrained(save_tiny("model", tokenizer, family, **FAMILIES[family][1]))
    assert_right(
        model, tiny, "token_logprobs", lambda tokens: stock_logprobs(model, tokens), FORMS, forward_tokens=limit
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_parts_of_a_batch_keep_to_the_limit(tiny, layout):
    model, shapes = AutoModelForCausalLM.from_pretrained(tiny), []
    (batch,) = PreferenceDM(tiny, pairs(8), val_fraction=0, chat_template="none", packing=layout).train_dataloader()
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: shapes.append(inputs[0].shape))
    Backbone(model, forward_tokens=100).logprobs(batch).sum().backward()
    assert max(shape.numel() for shape in shapes) <= 100 < batch["position_ids"].numel()


@pytest.mark.parametrize("kind", ["lora", "prefix tuning", "checkpointing", "torch's hooks"])
def test_layers_that_a_limit_computes_again_go_together_with_adapters_and_checkpointing(tiny, kind):
    model = AutoModelForCausalLM.from_pretrained(tiny, use_cache=False).train()
    if kind == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif kind == "torch's hooks":
        checkpoint(model.model.layers[0])
    else:
        prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2) if kind == "lora" else prefix)
        perturb(model, 0.1)
    assert_right(model, tiny, "token_logprobs", lambda t: stock_logprobs(model, t), FORMS[:3], forward_tokens=20)


def test_an_encoder_runs_in_parts_too(encoder):
    model = AutoModelForSequenceClassification.from_pretrained(encoder, num_labels=2)
    assert_right(model, encoder, "scores", lambda t: model(torch.tensor([t.ids.tolist()])).logits, forward_tokens=50)


@pytest.mark.parametrize(
    "family, checkpointing, limit", [("llama", True, 0), ("llama", False, 100), ("gemma2", False, 0)]
)
@pytest.mark.sampled(1)
def test_layers_are_compiled_once_for_all_batch_shapes(tiny, tokenizer, monkeypatch, family, checkpointing, limit):
    """The graphs are run as they are traced, because generating machine code takes minutes on a CPU."""
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(compiling, "_compile", cache(partial(torch.compile, dynamic=True, backend=counter)))
    torch.compiler.reset()
    folder = save_tiny("model", tokenizer, family, num_hidden_layers=4, **FAMILIES[family][1])
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_right(
        model,
        tiny,
        "token_logprobs",
        lambda tokens: stock_logprobs(model, tokens),
        FORMS[:1],
        compile=True,
        forward_tokens=limit,
    )
    graphs = counter.frame_count
    for batch in PreferenceDM(tiny, pairs(9), val_fraction=0, batch_size=4, packing="shared").train_dataloader():
        Backbone(model, compile=True, forward_tokens=limit).logprobs(batch).sum().backward()
    assert 0 < graphs == counter.frame_count <= 6
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_head_of_zeros_does_not_blind_the_proof(tiny, monkeypatch):
    model = AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
    model.score.weight.data.zero_()
    tree = routes.tree
    monkeypatch.setattr(routes, "tree", lambda *args: tree(*args).flip(1))
    assert "its outputs differ" in exactness_proof.Proof(ModelView(model)).verdict("shared", 64).fault


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_running_out_of_memory_is_no_verdict_on_the_model(tiny, monkeypatch, device):
    def fail(*args):
        if device == "cuda":
            raise torch.OutOfMemoryError
        torch.empty(1 << 50)

    backbone, batch = Backbone(AutoModelForCausalLM.from_pretrained(tiny)), batch_of(tiny, packing="shared")[0]
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(routes, "tree", fail)
        backbone.logprobs(batch)
    assert (
        backbone.logprobs(batch).shape == (8,)
        and not exactness_proof.Proof(ModelView(backbone)).verdict("shared", 64).fault
    )


def test_the_other_readings_equal_stock_ones(tiny):
    model, (batch, sequences) = AutoModelForCausalLM.from_pretrained(tiny), batch_of(tiny, packing="shared")
    logits = torch.cat(
        [model(torch.tensor([t.ids[:-1].tolist()])).logits[0, t.supervised[1:].tolist()] for t in sequences]
    )
    batch["target_ids"][::2] = logits.argmax(1)[::2]
    backbone = Backbone(model)
    logprobs, hits = backbone.token_logprobs_and_hits(batch)
    assert hits.tolist() == (logits.argmax(1) == batch["target_ids"]).tolist() and 0 < hits.sum() < len(hits)
    torch.testing.assert_close(logprobs, logits.log_softmax(1).gather(1, batch["target_ids"][:, None])[:, 0])
    torch.testing.assert_close(backbone.token_scores(batch, [9, 4]), logits[:, [9, 4]])
    sums = torch.stack([own.sum() for own in logprobs.split([int(t.supervised.sum()) for t in sequences])])
    torch.testing.assert_close(backbone(batch), sums)


def test_a_request_that_the_model_cannot_serve_gets_a_clear_error(tiny, encoder):
    batch = batch_of(tiny, packing="shared")[0]
    t5 = AutoConfig.for_model("t5", d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2, vocab_size=2000)
    cases = [
        (AutoModelForMaskedLM.from_pretrained(encoder), "logprobs", "DistilBertForMaskedLM gives no log-probs"),
        (AutoModelForSequenceClassification.from_pretrained(encoder), "token_logprobs", "not an encoder"),
        (AutoModelForSequenceClassification.from_pretrained(encoder), "token_scores", "only its first token"),
        (AutoModelForSequenceClassification.from_pretrained(tiny), "logprobs", "AutoModelForCausalLM"),
        (AutoModelForSeq2SeqLM.from_config(t5), "logprobs", "decoder-only"),
        (AutoModel.from_pretrained(tiny), "logprobs", "AutoModelForCausalLM"),
        (AutoModelForCausalLM.from_pretrained(tiny), "scores", "AutoModelForSequenceClassification"),
    ]
    for model, method, message in cases:
        with pytest.raises(PacklightError, match=message):
            getattr(Backbone(model), method)(batch)
    backbone = Backbone(cases[-1][0])
    with pytest.raises(PacklightError, match="TokenCollator"):
        backbone.logprobs(next(iter(CriticDM(tiny, sample("critic")[:2]).train_dataloader())))
    with pytest.raises(PacklightError, match=r"data\.collator"):
        backbone.logprobs({"input_ids": torch.tensor([[5, 6]])})
    for other in (tiny, torch.nn.Sequential(backbone.model)):
        with pytest.raises(PacklightError, match="takes a transformers model"):
            Backbone(other)


def test_a_batch_is_moved_in_place_with_the_callers_own_keys(tiny):
    batch = batch_of(tiny, packing="shared")[0]
    move_batch(batch, torch.device("meta"))
    assert all(tensor.is_meta for tensor in (batch["shared_ids"], batch["margin"], batch["paths"]["keys"]))


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=7), min_size=1, max_size=7),
    st.sampled_from(LAYOUTS),
    st.sampled_from([1, 8]),
    st.booleans(),
    st.booleans(),
)
def test_a_batch_of_any_layout_holds_enough_to_rebuild_its_sequences(sequences, layout, multiple, was_left, left):
    examples = [Example([Tokens(ids, [True] * len(ids))]) for ids in sequences]
    batch = Collator(TaskDataset(None, None, "train"), Needs(), layout, Padding(9, multiple, was_left), False)(examples)
    rebuilt, width = repadded(batch, 0, left), max(map(len, sequences))
    padding = [[0] * (width - len(ids)) for ids in sequences]
    expected = [pad + ids if left else ids + pad for pad, ids in zip(padding, sequences, strict=True)]
    assert rebuilt["input_ids"].tolist() == expected
    assert torch.equal(rebuilt["attention_mask"].bool(), rebuilt["input_ids"] > 0)
    assert rebuilt["position_ids"][rebuilt["input_ids"] > 0].tolist() == [i for s in sequences for i in range(len(s))]
