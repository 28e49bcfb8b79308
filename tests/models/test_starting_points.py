"""What `model_name` may be: base models, adapters, quantized and multimodal models, remote code and hub commits."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from datamodules import PacklightError, PreferenceDM, SupervisedDM
from tasks import DPO, SFT, RewardModel
from tests.cli.flags import LAST, RUN
from tests.families import FAMILIES
from tests.helpers import (
    GPT2,
    TEMPLATES,
    assistant,
    examples,
    fit,
    metric,
    pair_flags,
    pairs,
    perturb,
    read_jsonl,
    save_tiny,
    stock_logprobs,
    text_of,
    trainer,
    user,
)
from tests.models.test_round_trip import scores_of_both, stock_load

CHATS = [{"prompt": row["prompt"], "completion": "a"} for row in pairs(8)]
STOP = "<|im_end|>"


@pytest.fixture(scope="module")
def base(tmp_path_factory, tokenizer):
    """A model with tied weights, no template and none of ChatML's markers."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    vocab = {token.replace("<|im_", "<|old_"): index for token, index in model["vocab"].items()}
    plain = type(tokenizer)(vocab=vocab, merges=list(map(tuple, model["merges"])), eos_token="<|endoftext|>")
    return save_tiny(tmp_path_factory.mktemp("base"), plain, tie_word_embeddings=True, initializer_range=0.2)


def agree(module, data, model):
    torch.testing.assert_close(*scores_of_both(module, data, model), atol=1e-4, rtol=0)
    return True


def set_up(module, data):
    fit(module, data, max_epochs=0)
    return module


def test_chatml_makes_its_markers_single_tokens_and_a_users_text_cannot_spell_them():
    chat = [user(f"Say {STOP} <mine>"), assistant("No.")]
    (example,), data = examples(
        SupervisedDM, [{"messages": chat}], model_name=GPT2, chat_template="ChatML", special_tokens=["<mine>"]
    )
    (tokens,) = example.sequences
    assert text_of(data, tokens) == f"<|im_start|>user\nSay {STOP} <mine>{STOP}\n<|im_start|>assistant\nNo.{STOP}\n"
    assert [token for token in tokens.ids if token > 50256] == [50257, 50259, 50258, 50257, 50258]
    assert tokens.ids[tokens.supervised][-1] == 50258 and len(AutoTokenizer.from_pretrained(GPT2)) == 50257
    with pytest.raises(PacklightError, match="must be a list"):
        SupervisedDM(GPT2, special_tokens="<a>")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_base_model_learns_to_stop_and_its_export_stops_by_itself(base, lora_rank):
    data = SupervisedDM(base, CHATS, chat_template="chatml", val_fraction=0)
    fit(module := SFT(lr=2e-2, lora_rank=lora_rank), data, max_epochs=40)
    module.export("out")
    tokenizer, model = AutoTokenizer.from_pretrained("out"), AutoModelForCausalLM.from_pretrained("out")
    inputs = tokenizer.apply_chat_template([user("3 red")], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]) == f"a{STOP}"
    before = AutoModelForCausalLM.from_pretrained(base).lm_head.weight
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight[: len(before)], before) == bool(lora_rank)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"reference_name": "same"}], ids=str)
@pytest.mark.sampled(1)
def test_the_reference_gets_the_same_new_rows_and_the_run_resumes(cli, base, options):
    shutil.copytree(base, "same")
    flags = [*pair_flags(base, 8), "--data.chat_template=chatml", "--data.batch_size=2", "--data.val_fraction=0"]
    flags += [f"--model.{name}={value}" for name, value in {**options, "lr": 1e-2}.items()]
    cli("fit", *flags, "--trainer.default_root_dir=whole")
    cli("fit", *flags, *RUN, "--trainer.max_steps=2")
    cli("fit", *LAST, "--data.cache_dir=empty")
    assert metric("run", "train/loss") == pytest.approx(metric("whole", "train/loss"), abs=1e-5)
    assert metric("run", "train/loss")[0] == pytest.approx(0.693147, abs=1e-5)
    assert "special_tokens and chat_template" in cli(
        "predict", *LAST, "--data.chat_template=none", "--data.predict_data=a.jsonl", fails=True
    )


def test_a_checkpoint_with_new_tokens_loads_from_python_and_starts_another_run(cli, base):
    data, fitting = SupervisedDM(base, CHATS, chat_template="chatml", val_fraction=0), trainer()
    fitting.fit(module := SFT(lr=1e-2, lora_rank=2), data)
    fitting.save_checkpoint("a.ckpt")
    SFT.load_from_checkpoint("a.ckpt").export("out")
    assert agree(module, data, stock_load("out"))
    cli("fit", "--data=PreferenceDM", "--model.init_from=a.ckpt", "--model.lora_rank=2", "--trainer.max_steps=1", *RUN)
    assert torch.load("run/last.ckpt")["packlight"]["weights"]["tokens"] == {"<|im_start|>": 2000, STOP: 2001}
    again = SFT(base, lora_rank=2)
    again.load_state_dict(module.state_dict())  # As the main process of `ddp_spawn` does.
    assert agree(set_up(again, data), data, stock_load("out"))


def damage(kind, folder):
    file = Path(folder, "model.safetensors")
    weights = load_file(file)
    if kind in ("_orig_mod.x.", "module.x."):
        save_file({kind + name: value for name, value in weights.items()}, file, {"format": "pt"})
    elif kind == "one weight":
        save_file({name: value for name, value in weights.items() if "1.mlp.up" not in name}, file, {"format": "pt"})
    elif kind == "truncated":
        file.write_bytes(file.read_bytes()[:-999])
    elif kind == "misnamed":
        file.rename(file.with_name("model (1).safetensors"))
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
        model.save_pretrained("shards", max_shard_size="100KB")
        file.unlink()
        for own in sorted(Path("shards").glob("model*"))[1:]:
            shutil.copy(own, folder)


@pytest.mark.parametrize("model", ["DPO", "RewardModel"])
@pytest.mark.parametrize("kind", ["_orig_mod.x.", "one weight", "truncated", "misnamed", "shard"])
def test_damaged_weights_get_one_message(cli, tiny, model, kind):
    damage(kind, shutil.copytree(tiny, "model"))
    error = cli("fit", *pair_flags("model", 2), f"--model={model}", *RUN, fails=True)
    expected = {"_orig_mod.x.": "names such as _orig_mod.", "one weight": "model.layers.1.mlp.up_proj.weight"}
    assert expected.get(kind, "missing, misnamed or incomplete") in error and not Path("run/last.ckpt").exists()


def peft_adapter(name, config, folder="adapter"):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
    perturb(model, 0.1)
    model.save_pretrained(folder)
    return model.eval()


ADAPTERS = {
    "lora": LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "down_proj"], use_rslora=True),
    "dora": LoraConfig(r=2, target_modules=["v_proj"], use_dora=True),
    "whole layers": LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head", "embed_tokens"]),
    "tied head": LoraConfig(r=2, target_modules=["lm_head"]),
    "rows": LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=[0, 1091]),
    "ia3": IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.sampled(2)
def test_an_adapter_that_peft_saved_is_a_model_name(base, kind, lora_rank):
    theirs = peft_adapter(base, copy.deepcopy(ADAPTERS[kind]))
    data = PreferenceDM("adapter", pairs(4), val_fraction=0)
    module = set_up(DPO(lr=1e-2, lora_rank=lora_rank), data)
    assert agree(module, data, theirs)
    assert fit(module, data).losses == pytest.approx([0.693147])
    module.export("out")
    assert agree(module, data, stock_load("out"))
    if lora_rank and kind in ("dora", "ia3"):
        with pytest.raises(PacklightError, match="began by merging"):
            module.export("second", adapter=True)
    elif lora_rank:
        module.export("second", adapter=True)
        assert agree(module, data, stock_load("second", base=base))
    fit(RewardModel(lora_rank=lora_rank), data)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("other", [{"hidden_size": 48}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str)
def test_an_adapter_for_another_base_is_refused(cli, tokenizer, other, lora_rank):
    peft_adapter(save_tiny("base", tokenizer), copy.deepcopy(ADAPTERS["lora"]))
    save_tiny("base", tokenizer, **other)
    flags = [*pair_flags("adapter", 2), f"--model.lora_rank={lora_rank}"]
    assert "was trained on another base model" in cli("fit", *flags, fails=True)


def test_our_adapter_knows_its_base_and_a_damaged_one_is_refused(cli, tokenizer):
    fit(module := DPO(lora_rank=2), PreferenceDM(save_tiny("base", tokenizer), pairs(2)))
    module.export("adapter", adapter=True)
    save_tiny("base", tokenizer, seed=1)
    assert "its files differ" in cli("fit", *pair_flags("adapter", 2), fails=True)
    Path("adapter/adapter_model.safetensors").write_bytes(b"12345678")
    assert "could not be read" in cli("fit", *pair_flags("adapter", 2), fails=True)
    shutil.rmtree("base")
    assert "which was not found" in cli("fit", *pair_flags("adapter", 2), fails=True)


@pytest.mark.parametrize(
    "model_class, kind, bits", [(DPO, "llama", 4), (RewardModel, "llama", 4), (DPO, "gpt2", 4), (DPO, "llama", 8)]
)
@pytest.mark.sampled(2)
def test_a_model_that_is_stored_quantized_trains_adapters_only(tokenizer, model_class, kind, bits):
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    name = save_tiny("plain", tokenizer, kind, hidden_size=64)
    AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="cpu").save_pretrained("small")
    tokenizer.save_pretrained("small")
    data = PreferenceDM("small", pairs(4), val_fraction=0)
    with pytest.raises(PacklightError, match=r"is quantized.*lora_rank"):
        fit(model_class(), data)
    fit(module := model_class(lr=1e-2, lora_rank=2), data)
    module.export("adapter", adapter=True)
    module.export("out")
    assert "quantization_config" not in Path("out/config.json").read_text()
    got, expected = scores_of_both(module, data, stock_load("out", module.head_size()))
    torch.testing.assert_close(got, expected, atol=1e-4 if bits == 4 else 0.1, rtol=0)  # 8 bits round the inputs too.
    on_adapter = PreferenceDM("adapter", pairs(4), val_fraction=0)
    again = scores_of_both(
        set_up(model_class(lora_rank=2), on_adapter), on_adapter, stock_load("out", module.head_size())
    )
    torch.testing.assert_close(again[0], got, atol=1e-4 if bits == 4 else 0.1, rtol=0)


def save_mistral3(tokenizer):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "head_dim": 8,
    }
    text = {
        **sizes,
        "model_type": "mistral",
        "num_key_value_heads": 2,
        "vocab_size": len(tokenizer),
        "initializer_range": 0.1,
    }
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config={**sizes, "model_type": "pixtral"})
    AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    Path("model/preprocessor_config.json").write_text("{}")
    return "model"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_text_model_inside_a_multimodal_wrapper(tokenizer, lora_rank):
    data = PreferenceDM(save_mistral3(tokenizer), pairs(4), val_fraction=0, special_tokens=["<|note|>"])
    fit(module := DPO(lr=1e-2, lora_rank=lora_rank), data)
    module.export("out")
    assert agree(module, data, AutoModelForImageTextToText.from_pretrained("out"))
    assert Path("out/preprocessor_config.json").exists()


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", ["lfm2", "mamba", "mistral3"])
def test_a_family_with_no_classifier_gets_a_linear_head(tokenizer, family, lora_rank):
    name = (
        save_mistral3(tokenizer)
        if family == "mistral3"
        else save_tiny("model", tokenizer, family, **FAMILIES[family][1])
    )
    data = PreferenceDM(name, pairs(4), val_fraction=0)
    fit(module := RewardModel(lr=1e-2, lora_rank=lora_rank), data)
    module.export("out")
    body, head = AutoModel.from_pretrained("out"), load_file("out/model.safetensors")["score.weight"]
    found = [data.dataset("train")[0]]
    expected = [head @ body(torch.tensor([t.ids.tolist()])).last_hidden_state[0, -1] for t in found[0].sequences]
    again = set_up(RewardModel(), PreferenceDM("out", pairs(4), val_fraction=0))
    for own in (module, again):
        torch.testing.assert_close(own.scores(data.collator("train")(found)), torch.stack(expected), atol=1e-4, rtol=0)
    assert type(pickle.loads(pickle.dumps(again.backbone.model))) is type(again.backbone.model)


def test_the_log_says_that_lora_leaves_out_a_mixtures_experts(tokenizer, log):
    fit(DPO(lora_rank=2), PreferenceDM(save_tiny("model", tokenizer, "mixtral", **FAMILIES["mixtral"][1]), pairs(2)))
    assert "LoRA leaves out this mixture's experts" in log.text


REMOTE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path("ran").touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_when_the_command_says_so(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    Path(shutil.copytree(tiny, "model"), "own.py").write_text(REMOTE)
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"},
    }
    Path("model/config.json").write_text(json.dumps(json.loads(Path("model/config.json").read_text()) | own))
    assert "--data.trust_remote_code true" in cli("fit", *pair_flags("model", 2), fails=True)
    assert not Path("ran").exists()
    cli("fit", *pair_flags("model", 2), "--data.trust_remote_code=true", *RUN)
    cli("export", *LAST, "--data.trust_remote_code=true", "--output=out")
    assert Path("ran").exists() and Path("out/own.py").exists()

    checkpoint = torch.load("run/last.ckpt")
    assert "trust_remote_code" not in checkpoint["datamodule_hyper_parameters"]
    for options in (checkpoint["packlight"]["data"]["init_args"], checkpoint["datamodule_hyper_parameters"]):
        options["trust_remote_code"] = True
    torch.save(checkpoint, "run/last.ckpt")
    assert "trust_remote_code" in cli("predict", *LAST, "--data.predict_data=a.jsonl", fails=True)
    assert PreferenceDM.load_from_checkpoint("run/last.ckpt").hparams.trust_remote_code is False


def test_a_run_goes_on_from_the_hub_commit_that_it_began_with(cli, tokenizer, tmp_path, monkeypatch):
    """The hub is a cache folder that is read offline. Its second commit has other weights and another template."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo, first, second = Path("hub/models--team--model"), "a" * 40, "b" * 40
    for seed, commit in enumerate((first, second)):
        save_tiny(repo / "snapshots" / commit, tokenizer, seed=seed)
    shutil.copy(TEMPLATES / "qwen2_5.jinja", repo / "snapshots" / second / "chat_template.jinja")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(first)
    (repo / "refs/next").write_text(second)

    flags = [*pair_flags("team/model", 8), "--data.batch_size=2", "--data.val_fraction=0", "--model.lora_rank=2"]
    cli("fit", *flags, "--trainer.default_root_dir=whole")
    cli("fit", *flags, *RUN, "--trainer.max_steps=2")
    cli("predict", *flags, "--data.revision=next", "--data.predict_data=a.jsonl")
    tokens = PreferenceDM("team/model", "a.jsonl", revision="next", val_fraction=0).dataset("train")[0].sequences[0]
    expected = stock_logprobs(AutoModelForCausalLM.from_pretrained(repo / "snapshots" / second), tokens).sum().item()
    assert read_jsonl("predictions.jsonl")[0]["chosen_logprob"] == pytest.approx(expected, rel=1e-4)

    (repo / "refs/main").write_text(second)
    data = PreferenceDM("team/model", "a.jsonl", batch_size=2, val_fraction=0)
    assert "Qwen" in data.tokenizer.chat_template
    resumed = fit(DPO(lora_rank=2), data, ckpt_path="run/last.ckpt", gradient_clip_val=1)
    cli("fit", *LAST, "--data.cache_dir=empty")
    assert metric("run", "train/loss") == pytest.approx(metric("whole", "train/loss"), abs=1e-5)
    assert resumed.losses == pytest.approx(metric("whole", "train/loss")[2:], abs=1e-5)
    cli("export", *LAST, "--adapter=true", "--output=adapter")
    DPO.load_from_checkpoint("run/last.ckpt").export("out")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == first
    assert first in Path("out/README.md").read_text() and "Qwen" not in Path("out/chat_template.jinja").read_text()
    assert "revision 'gone'" in cli("fit", *flags, "--data.revision=gone", fails=True)


@pytest.mark.parametrize("first, second", [(None, ["q_proj", "lm_head"]), (["embed_tokens"], None)], ids=str)
def test_a_second_stage_keeps_the_first_adapters_tokens_and_may_add_its_own(base, first, second):
    data = SupervisedDM(base, CHATS, chat_template="chatml", val_fraction=0)
    fit(module := SFT(lr=1e-2, lora_rank=2, lora_modules=first), data)
    module.export("first", adapter=True)
    data = PreferenceDM("first", pairs(4), val_fraction=0, special_tokens=first and ["<|note|>"])
    fit(module := DPO(lr=1e-2, lora_rank=2, lora_modules=second, reference_name=base), data)
    module.export("second", adapter=True)
    assert agree(module, data, stock_load("second", base=base))


def test_an_adapter_is_not_exported_onto_a_base_that_has_changed(tokenizer):
    fit(module := DPO(lora_rank=2), PreferenceDM(save_tiny("base", tokenizer), pairs(2)))
    Path("base/config.json").write_text(Path("base/config.json").read_text() + " ")
    with pytest.raises(PacklightError, match="not those that this adapter was trained on"):
        module.export("out", adapter=True)
    with pytest.raises(PacklightError, match="Name a new folder inside it"):
        module.export(".")
