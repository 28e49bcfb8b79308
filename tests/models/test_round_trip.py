"""Whatever was trained, and however it is exported, stock transformers and PEFT give the scores of `predict`."""

import gc
import json
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
)

from datamodules import PacklightError, PreferenceDM, SupervisedDM
from tasks import DPO, SFT, RewardModel
from tasks.checkpoints.export_formats import MergedModel
from tests.helpers import fit, pairs, predict, read_jsonl, save_tiny, stock_logprobs, trainer
from tests.tasks_table import TASKS

LORA = {"lora_rank": 2}
TOKENS = {"special_tokens": ["<|note|>"]}
WAYS = {
    "full": ({}, {}),
    "lora": (LORA, {}),
    "head": ({**LORA, "lora_modules": ["q_proj", "lm_head"]}, {}),
    "head and embeddings": ({**LORA, "lora_modules": ["q_proj", "embed_tokens", "lm_head"]}, {}),
    "full with tokens": ({}, TOKENS),
    "lora with tokens": (LORA, TOKENS),
    "embeddings with tokens": ({**LORA, "lora_modules": ["embed_tokens"]}, TOKENS),
    "nf4 with tokens": ({**LORA, "quantize": "nf4"}, TOKENS),
}
MODELS = ("reward", "supervised", "inpo", "arena", "process", "critic", "grpo", "kto")
CASES = [("dpo", way, is_tied) for way in WAYS for is_tied in (False, True)]
CASES += [
    (task, way, bool((at + number) % 2))
    for at, task in enumerate(MODELS)
    for number, way in enumerate(WAYS)
    if way != "head" and (task == "reward" or number % 3 == at % 3)
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory, tokenizer):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64}
    return {
        tie: save_tiny(tmp_path_factory.mktemp("base"), tokenizer, tie_word_embeddings=tie, **sizes)
        for tie in (False, True)
    }


def stock_load(folder, outputs=None, base=None, **options):
    """As the model card says. A `base` makes the folder an adapter."""
    auto = AutoModelForCausalLM if outputs is None else AutoModelForSequenceClassification
    if base is None:
        return auto.from_pretrained(folder, **options)
    model = auto.from_pretrained(base, **({} if outputs is None else {"num_labels": outputs}), **options)
    if (size := len(AutoTokenizer.from_pretrained(folder))) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(size, mean_resizing=False)
    return PeftModel.from_pretrained(model, folder)


def scores_of_both(module, data, model):
    """The module's and the stock model's outputs for the sequences of the first batch."""
    dataset = data.dataset("train")
    found = [dataset[index] for index in range(3)]
    batch = data.collator("train")(found)
    sequences = [e.sequences[k] for k in range(9) for e in found if k < len(e.sequences)]
    ids = [torch.tensor([tokens.ids.tolist()]) for tokens in sequences]
    with torch.no_grad():
        if module.head_size() is not None:
            model.config.pad_token_id = None
            return module.scores(batch), torch.cat([model(input_ids=own).logits for own in ids])
        if "target_ids" in batch:
            return module.backbone.token_logprobs(batch), torch.cat([stock_logprobs(model, t) for t in sequences])
        wanted = data.reward_token_ids
        logits = [model(own).logits[0, t.supervised.tolist()][:, wanted] for own, t in zip(ids, sequences, strict=True)]
        return module.backbone.token_scores(batch, wanted), torch.cat(logits)


@pytest.mark.parametrize("task, way, is_tied", CASES, ids=str)
@pytest.mark.sampled(5)
def test_the_export_and_the_adapter_score_as_the_trained_model_does(bases, task, way, is_tied):
    (data_class, model_class, rows), (options, data_options) = TASKS[task], WAYS[way]
    marked = json.loads(json.dumps(rows()[:6]).replace('"prompt": "', '"prompt": "<|note|>'))
    data = data_class(bases[is_tied], marked, max_length=200, val_fraction=0, batch_size=3, **data_options)
    fit(module := model_class(lr=1e-2, **options), data)
    module.export("whole")
    torch.testing.assert_close(
        *scores_of_both(module, data, stock_load("whole", module.head_size())), atol=1e-4, rtol=0
    )
    if options:
        module.export("adapter", adapter=True)
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        loading = {"quantization_config": nf4, "device_map": "cpu"} if "quantize" in options else {}
        model = stock_load("adapter", module.head_size(), bases[is_tied], **loading)
        for layer in model.modules():
            vars(layer)["support_avx512bf16_for_cpu"] = False  # Its kernel would compute in bf16.
        torch.testing.assert_close(*scores_of_both(module, data, model), atol=1e-4, rtol=0)
        assert not Path("adapter/model.safetensors").exists()
    for folder in ("whole", "adapter")[: 1 + (bool(options) and "quantize" not in options)]:
        again, served = model_class(), data_class(folder, marked, max_length=200, val_fraction=0)
        fit(again, served, limit_train_batches=0, max_epochs=0)
        torch.testing.assert_close(
            *scores_of_both(again, served, stock_load("whole", module.head_size())), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("flags", [[], ["--adapter=true"]], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.sampled(2)
def test_a_rounded_export_reports_its_error(cli, tiny, log, dtype, flags):
    data, fitting = PreferenceDM(tiny, pairs(4), val_fraction=0), trainer()
    fitting.fit(module := DPO(lr=1e-2, **LORA), data)
    fitting.save_checkpoint("a.ckpt")
    cli("export", "--ckpt_path=a.ckpt", "--output=out", f"--dtype={dtype}", *flags)
    (file,) = Path("out").glob("*.safetensors")
    assert {weight.dtype for weight in load_file(file).values()} == {getattr(torch, dtype)}
    report = log.text.partition(f"rounded to {dtype}, gives")[2]
    assert 0 < float(report.partition("a short probe is ")[2].split(",")[0]) < 0.1
    model = stock_load("out", base=tiny if flags else None, dtype=torch.float32)
    torch.testing.assert_close(*scores_of_both(module, data, model), atol=0.05, rtol=0)


@pytest.mark.parametrize("adapter", [False, True])
def test_an_export_that_would_score_otherwise_is_not_written(tiny, adapter):
    fit(module := DPO(**LORA), PreferenceDM(tiny, pairs(2)))
    norm = module.backbone.model.model.norm
    with (
        norm.register_forward_hook(lambda layer, inputs, output: output * 1.05),
        pytest.raises(PacklightError, match="failed its check: its outputs differ"),
    ):
        module.export("out", adapter=adapter)
    assert not list(Path().glob("*out*")) + list(Path().glob(".out*"))
    module.export("out", adapter=adapter)


def test_weights_that_overflow_float16_are_refused(tiny):
    fit(module := SFT(), SupervisedDM(tiny, [{"prompt": "q", "completion": "a"}]))
    module.backbone.model.model.layers[0].mlp.up_proj.weight.data *= 1e7
    with pytest.raises(PacklightError, match="A higher --dtype"):
        module.export("out", dtype="float16")
    with pytest.raises(PacklightError, match="has no adapter"):
        module.export("out", adapter=True)


@pytest.mark.parametrize("options", [{}, LORA], ids=str)
def test_the_command_has_let_go_of_the_trained_weights_when_it_loads_the_export(cli, tokenizer, monkeypatch, options):
    name, fitting = save_tiny("model", tokenizer, intermediate_size=52), trainer()
    fitting.fit(RewardModel(**options), PreferenceDM(name, pairs(2)))
    fitting.save_checkpoint("a.ckpt")
    del fitting
    alive, load = [], MergedModel.load

    def counting(*args):
        alive.append(sum(type(own) is torch.nn.Parameter and 52 in own.shape for own in gc.get_objects()))
        return load(*args)

    monkeypatch.setattr(MergedModel, "load", counting)
    cli("export", "--ckpt_path=a.ckpt", "--output=out")
    assert alive == [0]


def test_a_generation_config_that_transformers_would_not_save_is_exported_as_it_is(tokenizer):
    name = save_tiny("model", tokenizer)
    Path(name, "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9, "eos_token_id": 0}')
    fit(module := DPO(), PreferenceDM(name, pairs(2)))
    module.export("out")
    config = AutoModelForCausalLM.from_pretrained("out").generation_config
    assert (config.temperature, bool(config.do_sample), config.eos_token_id) == (0.6, False, [0, 2])


def test_the_card_names_the_task_the_data_and_the_options_but_no_folder_or_text(cli, tiny, tmp_path):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs(2)))
    data = PreferenceDM(
        tiny,
        tmp_path / "rows.jsonl",
        defaults={"system": "Be brief."},
        where={"chosen": [row["chosen"] for row in pairs(2)]},
        packing="packed",
    )
    fit(module := DPO(beta=0.3), data)
    module.export("out")
    card = Path("out/README.md").read_text()
    run = yaml.safe_load(card.partition("defaults:\n")[2].partition("Give this folder")[0])
    assert (run["task"], run["model_options"]) == ("PreferenceDM", {"beta": 0.3}) and "base_model" not in card
    shown = {"train_data": "(not shown)", "packing": "packed", "defaults": "(not shown)", "where": "(not shown)"}
    assert shown.items() <= run["data_options"].items()
    assert str(tmp_path.parent) not in card and "brief" not in card
    assert pairs(2)[0]["chosen"] not in card + Path("out/config.json").read_text()


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.sampled(1)
def test_an_encoder_with_a_new_pooler_is_the_same_under_any_later_seed(cli, encoder, monkeypatch, adapter):
    name = save_tiny("bert", AutoTokenizer.from_pretrained(encoder), "bert", max_position_embeddings=512)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    PreTrainedModel.save_pretrained(
        model.bert, name, state_dict={k: v for k, v in model.bert.state_dict().items() if "pooler" not in k}
    )
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    data, fitting = PreferenceDM(name, pairs(4), predict_data=pairs(4), val_fraction=0), trainer()
    fitting.fit(module := RewardModel(lr=1e-2, **LORA), data)
    fitting.save_checkpoint("a.ckpt")
    expected = [line["chosen_reward"] for line in predict(module, data)]
    cli(
        "export",
        "--ckpt_path=a.ckpt",
        "--output=out",
        f"--adapter={adapter}",
        "--data.train_data=null",
        "--data.predict_data=null",
    )
    torch.testing.assert_close(
        *scores_of_both(module, data, stock_load("out", 1, name if adapter else None)), atol=1e-4, rtol=0
    )
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs(4)))
    cli("predict", "--ckpt_path=a.ckpt", "--data.predict_data=rows.jsonl")
    assert [line["chosen_reward"] for line in read_jsonl("predictions.jsonl")] == pytest.approx(expected, abs=1e-5)


def test_the_adapter_of_a_classifier_whose_head_has_two_layers(encoder):
    name = save_tiny("model", AutoTokenizer.from_pretrained(encoder), "roberta", max_position_embeddings=514)
    fit(module := RewardModel(lr=1e-2, **LORA), data := PreferenceDM(name, pairs(4), val_fraction=0))
    module.export("out", adapter=True)
    torch.testing.assert_close(*scores_of_both(module, data, stock_load("out", 1, name)), atol=1e-4, rtol=0)
