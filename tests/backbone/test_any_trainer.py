"""`share_prefixes` on a stock model, against the same model without it."""

import copy
import inspect
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, DataCollatorWithFlattening

from packlight import Backbone, PacklightError, make_batch, share_prefixes
from tests.backbone.trainers import padded
from tests.families import FAMILIES
from tests.helpers import distance, gradients, perturb, save_tiny

NO_DROPOUT = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, "opt": {"dropout": 0.0}}
PROMPT = list(range(100, 130))
SEQUENCES = [[*PROMPT, 7, 8, 9], [*PROMPT, *range(40, 52)], list(range(300, 311)), [*PROMPT, 7, 8, 20, 21], PROMPT[:9]]


def load(tokenizer, family, auto=AutoModelForCausalLM, **options):
    settings = FAMILIES[family][1] | NO_DROPOUT.get(family, {}) | options
    return auto.from_pretrained(save_tiny("model", tokenizer, family.split()[0], **settings)).train()


def step(model, call):
    """The output, the gradients, and the token slots that the last linear layer of the body computed."""
    matrices = (
        module for module in model.base_model.modules() if hasattr(module, "weight") and module.weight.dim() == 2
    )
    *_, layer = (module for module in matrices if module is not model.get_output_embeddings())
    slots, forward = [], layer.forward
    layer.forward = lambda inputs: slots.append(inputs.shape[:-1].numel()) or forward(inputs)
    torch.manual_seed(0)
    output = model(**call)
    del layer.forward
    output.loss.backward()
    return output, gradients(model), slots[-1]


def shares(model, call):
    """Whether the call computes fewer slots with sharing. Either way, its loss and gradients must be the stock ones."""
    (expected, theirs, more), (got, ours, fewer) = step(model, call), step(share_prefixes(copy.deepcopy(model)), call)
    assert got.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5) and distance(ours, theirs) < 1e-4
    return fewer < more


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_its_own_loss_and_gradients(tokenizer, family):
    model = load(tokenizer, family)
    if family == "phimoe":  # Its routers draw at random in training.
        assert not shares(model, padded(SEQUENCES))
        model.eval().config.use_cache = False
    assert shares(model, padded(SEQUENCES))
    model.gradient_checkpointing_enable()
    # Without position_ids, padding on the left moves a row's tokens, and these families would notice.
    assert shares(model, padded(SEQUENCES, left=True)) == (family not in ("gpt2", "opt"))
    assert shares(model, padded(SEQUENCES, left=True, positions=True))


@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_5_text"])
@pytest.mark.sampled(1)
def test_any_tree_of_sequences_gives_the_stock_result(tokenizer, family):
    model = load(tokenizer, family)
    pieces = st.lists(st.sampled_from([[5], [6], [7, 8, 9], list(range(10, 85))]), min_size=1, max_size=4)

    @settings(max_examples=12, deadline=None, derandomize=True)
    @given(st.lists(pieces, min_size=2, max_size=6), st.booleans())
    def check(rows, left):
        sequences = [[token for piece in row for token in piece] for row in rows]
        assert shares(model, padded([*sequences, *[list(range(10, 99))] * 4], left))

    check()


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_lora_is_shared_whether_it_comes_before_or_after(tiny, is_first, reentrant):
    found = []
    for share in (lambda model: model, share_prefixes):
        torch.manual_seed(0)
        model, lora = AutoModelForCausalLM.from_pretrained(tiny), LoraConfig(target_modules="all-linear")
        model = get_peft_model(share(model), lora) if is_first else share(get_peft_model(model, lora))
        perturb(model)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        output = model.train()(**padded(SEQUENCES))
        output.loss.backward()
        found.append((output, gradients(model)))
    at_padding = found[1][0].logits[2, -2:]  # They were not computed, and so are all the same.
    assert distance(found[1][1], found[0][1]) < 1e-4 and at_padding[0].equal(at_padding[1])


def test_hidden_states_router_logits_and_the_balancing_loss_are_spread_to_the_rows(tokenizer):
    model = load(tokenizer, "mixtral", router_aux_loss_coef=1.0)
    call = padded(SEQUENCES) | {"output_hidden_states": True, "output_router_logits": True}
    assert shares(model, call)
    real, expected, got = call["attention_mask"].bool(), model(**call), share_prefixes(model)(**call)
    for ours, theirs in zip(got.hidden_states, expected.hidden_states, strict=True):
        assert torch.allclose(ours[real], theirs[real], atol=1e-4)
    assert got.aux_loss.item() == pytest.approx(expected.aux_loss.item(), rel=1e-5)
    as_tuple = model.model(call["input_ids"], call["attention_mask"], return_dict=False)
    assert isinstance(as_tuple, tuple) and torch.allclose(as_tuple[0], got.hidden_states[-1])


@pytest.mark.parametrize("left", [False, True])
def test_a_classifier_is_shared_unless_its_head_reads_padding(tokenizer, left):
    model = load(tokenizer, "llama", AutoModelForSequenceClassification)
    labels = {"labels": torch.tensor([0, 1, 1, 0, 1])}
    assert shares(model, padded(SEQUENCES, left=left, pad_id=model.config.pad_token_id) | labels)
    assert shares(model, padded(SEQUENCES, left=left, pad_id=55) | labels) == left


def with_hole(model, call):
    call["attention_mask"][0, 4] = 0


def packed(model, call, **changes):
    call |= {"attention_mask": None, "position_ids": torch.arange(42).remainder(20).expand(5, -1), "use_cache": False}
    call |= changes


@pytest.mark.parametrize(
    "alter, reason",
    [
        (with_hole, "padding between its tokens"),
        (lambda model, call: packed(model, call, use_cache=None), "lets sequences see each other"),
        (lambda model, call: packed(model, call, attention_mask=torch.ones(5, 42)), "lets sequences see each other"),
        (lambda model, call: packed(model, call, seq_idx=torch.zeros(5, 42)), "mark different sequences"),
        (lambda model, call: packed(model, call, cu_seq_lens_q=torch.tensor([0, 210])), "mark different sequences"),
        (lambda model, call: packed(model, call, position_ids=torch.arange(3, 45)[None]), "tokens from 0"),
        (lambda model, call: call.update(is_causal=False), "sees the whole sequence"),
        (lambda model, call: call.update(labels=call["input_ids"]), "a label is predicted from padding"),
        (lambda model, call: model.eval(), "they return a cache"),
        (lambda model, call: call.update(use_cache=True), "they return a cache"),
        (lambda model, call: call.update(inputs_embeds=torch.ones(5, 42, 32), input_ids=None), "given inputs_embeds"),
        (lambda model, call: setattr(model.model.layers[0].self_attn, "attention_dropout", 0.5), "has dropout"),
        (lambda model, call: model.model.norm.register_forward_hook(lambda m, i, o: o.flip(0)), "a forward hook"),
        (lambda model, call: call.update(padded([[3, 4, 5], [6, 7, 8]])), ""),
    ],
)
def test_a_call_that_sharing_would_change_runs_the_stock_code(tiny, log, alter, reason):
    model, call = AutoModelForCausalLM.from_pretrained(tiny).train(), padded(SEQUENCES)
    alter(model, call)
    assert not shares(model, call) and reason in log.text


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.sampled(14)
def test_packed_rows_give_the_stock_result_and_share_if_the_stock_model_keeps_them_apart(tokenizer, family, is_marked):
    model, rows = load(tokenizer, family), [{"input_ids": ids} for ids in SEQUENCES]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=is_marked, return_seq_idx=is_marked)
    call = collate(rows) | {"use_cache": False}
    try:
        model(**call)
    except (TypeError, ValueError):
        pytest.skip("the stock model takes no such call")
    is_shared = shares(model, call)
    assert is_shared or family not in ("llama", "qwen2", "qwen3", "mistral", "mixtral", "gemma3_text")
    assert not is_shared or family not in ("mamba", "bloom")


def test_a_biased_convolution_is_not_shared_under_left_padding(tokenizer):
    perturb(model := load(tokenizer, "lfm2", conv_bias=True), 0.05)
    assert shares(model, padded(SEQUENCES)) and not shares(model, padded(SEQUENCES, left=True))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_model_under_accelerates_autocast_can_be_copied_and_unwrapped(tiny, is_first):
    AcceleratorState._reset_state(True)
    accelerator, call = Accelerator(mixed_precision="bf16", cpu=True), padded(SEQUENCES)
    model = AutoModelForCausalLM.from_pretrained(tiny).train()
    model = accelerator.prepare(share_prefixes(model)) if is_first else share_prefixes(accelerator.prepare(model))
    expected, twin = model(**call).loss, copy.deepcopy(model)
    perturb(model, 1.0)
    assert twin(**call).loss == expected and "attention_mask" in inspect.signature(twin.forward).parameters
    unwrapped = accelerator.unwrap_model(twin, keep_fp32_wrapper=False)
    assert unwrapped(**call).loss.item() == pytest.approx(expected.item(), rel=0.01)
    AcceleratorState._reset_state(True)


def test_prompt_tuning_runs_the_stock_code(tiny):
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), tuning).train()
    assert model(**padded(SEQUENCES)).logits.equal(share_prefixes(model)(**padded(SEQUENCES)).logits)


def test_a_loss_of_ones_own_that_reads_padding_is_refused(tiny):
    model, call = share_prefixes(AutoModelForCausalLM.from_pretrained(tiny)).train(), padded(SEQUENCES)
    with pytest.raises(PacklightError, match="outputs at padding"):
        model(call["input_ids"], call["attention_mask"]).logits.logsumexp(-1).sum().backward()


def test_the_model_still_generates_saves_copies_and_pickles(tiny):
    stock, model = (AutoModelForCausalLM.from_pretrained(tiny) for _ in range(2))
    assert share_prefixes(share_prefixes(model)) is model and model.state_dict().keys() == stock.state_dict().keys()
    prompts = {name: value for name, value in padded(SEQUENCES, left=True).items() if name != "labels"}
    for options in ({}, {"use_cache": False}):
        ours, theirs = (m.generate(**prompts, max_new_tokens=4, do_sample=False, **options) for m in (model, stock))
        assert ours.equal(theirs)

    expected, _, slots = step(model.train(), padded(SEQUENCES))
    model.save_pretrained("saved")
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    perturb(model, 1.0)
    for twin in twins:
        output, found, own_slots = step(twin, padded(SEQUENCES))
        assert output.loss == expected.loss and own_slots == slots and found and not gradients(model)
    assert AutoModelForCausalLM.from_pretrained("saved")(**padded(SEQUENCES)).loss.item() == pytest.approx(
        expected.loss.item()
    )
    assert "forward" not in vars(model.model._replicate_for_data_parallel())


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_a_backbone_runs_such_a_model_as_any_other(tokenizer, family):
    model, batch = load(tokenizer, family), make_batch(SEQUENCES, [[n > 0 for n in range(len(s))] for s in SEQUENCES])
    assert Backbone(copy.deepcopy(model)).logprobs(batch).equal(Backbone(share_prefixes(model)).logprobs(batch))


def test_anything_but_a_decoder_with_a_head_is_refused(tiny, encoder):
    for wrong in (tiny, AutoModel.from_pretrained(tiny), AutoModelForSequenceClassification.from_pretrained(encoder)):
        with pytest.raises(PacklightError, match="share_prefixes takes a decoder"):
            share_prefixes(wrong)
