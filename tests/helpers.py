"""Tiny models, made-up rows, and the stock answers that the tests compare with."""

import csv
import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "datamodules" / "samples"
TEMPLATES = find_spec("trl") and Path(find_spec("trl").origin).parent / "chat_templates"  # GPU tests need no TRL.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
BERT = "distilbert/distilbert-base-uncased"
LAYOUTS = ["padded", "bucketed", "packed", "shared"]
WORDS = "red green blue stone river cloud bread horse paper glass music winter garden yellow silver table".split()


def shared(path):
    """A real file from beside the checkout. The test is skipped where there is none."""
    file = ROOT.parent / "shared" / path
    if not file.exists():
        pytest.skip(f"{path} is not at hand")
    return str(file)


def tokenizer_name(name):
    return {"smol": SMOL, "gpt2": GPT2, "bert": BERT}.get(name) or shared(f"tokenizers/{name}")


def small_tokenizer():
    """SmolLM2's tokenizer, template and control tokens, with only its first 2,000 entries."""
    whole = AutoTokenizer.from_pretrained(SMOL)
    model = json.loads(whole.backend_tokenizer.to_str())["model"]
    vocab = {token: index for token, index in model["vocab"].items() if index < 2000}
    merges = [(a, b) for a, b in model["merges"] if a in vocab and b in vocab and a + b in vocab]
    small = type(whole)(vocab=vocab, merges=merges, **whole.special_tokens_map)
    small.chat_template = whole.chat_template
    return small


def save_tiny(folder, tokenizer, kind="llama", seed=0, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    defaults = {**sizes, **ids, "num_key_value_heads": 2, "max_position_embeddings": 2048, "initializer_range": 0.1}
    given = {name: value for name, value in {**defaults, **options}.items() if value != "unset"}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **given)
    torch.manual_seed(seed)
    (AutoModel if "bert" in kind else AutoModelForCausalLM).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def phrase(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def pairs(count, seed=0):
    """Pairs of unequal lengths, in which the chosen reply ends in "yes"."""
    rng = random.Random(seed)
    return [
        {
            "prompt": f"{i} {phrase(rng, 1, 9)}",
            "chosen": phrase(rng, 1, 5) + " yes",
            "rejected": phrase(rng, 1, 5) + " no",
        }
        for i in range(count)
    ]


def groups(count, seed=0):
    """Groups of two to five answers, some of them tied. The last word of an answer gives its score."""
    rng, rows = random.Random(seed), []
    for i in range(count):
        scores = [*rng.sample(range(3), 2), *rng.choices(range(3), k=i % 4)]
        answers = [f"{phrase(rng, 1, 5)} {('no', 'or', 'yes')[score]}" for score in scores]
        rows.append({"prompt": f"{i} {phrase(rng, 1, 9)}", "completions": answers, "scores": scores})
    return rows


def wide_group(number):
    """Eight answers of about 25 tokens to a prompt of 300, which begins in its own way."""
    answers = [f"{k}" + " the" * 22 for k in range(8)]
    return {"prompt": f"{number}" + " of" * 300, "completions": answers, "scores": list(range(8))}


def rollouts(rows, seed=0):
    """The same groups with one row for each answer. The groups' rows are mixed, but each group keeps its order."""
    turns = [at for at, row in enumerate(rows) for _ in row["scores"]]
    random.Random(seed).shuffle(turns)
    answers = [iter(zip(row["completions"], row["scores"], strict=True)) for row in rows]
    return [
        dict(zip(("prompt", "completion", "reward"), (rows[at]["prompt"], *next(answers[at])), strict=True))
        for at in turns
    ]


def thumbs(count, seed=0):
    """Good replies end in "yes"."""
    return [
        {"prompt": row["prompt"], "completion": row["rejected" if i % 2 else "chosen"], "label": not i % 2}
        for i, row in enumerate(pairs(count, seed))
    ]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def pair_flags(name, count, split="train"):
    """The command line's flags for a file of `count` pairs."""
    path = write_jsonl("a.jsonl", pairs(count))
    return ["--data=PreferenceDM", f"--data.model_name={name}", f"--data.{split}_data={path}"]


def read_jsonl(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def sample(name, part="train"):
    return read_jsonl(SAMPLES / f"{name}.{part}.jsonl")


def metric(folder, name):
    with Path(folder, "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


def examples(data_class, rows, split="train", **options):
    """The examples that a DataModule makes of some rows, and the DataModule."""
    data = data_class(**{f"{split}_data": rows, "val_fraction": 0, **options})
    dataset = data.dataset(split)
    return [dataset[index] for index in range(len(dataset))], data


def plain(found):
    """Examples in a form that `==` can compare."""
    return [
        ([(t.ids.tolist(), t.supervised.tolist()) for t in e.sequences], {k: str(v) for k, v in e.values.items()})
        for e in found
    ]


def text_of(data, tokens):
    return data.tokenizer.decode(tokens.ids)


def trained_text(data, tokens):
    return data.tokenizer.decode(tokens.ids[tokens.supervised])


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(
        **{"accelerator": "cpu", "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0, **quiet, **options}
    )


class Watch(Callback):
    """Records the rows and loss of each optimizer step, and the first step's gradients."""

    def __init__(self):
        self.rows, self.losses, self.gradients, self.batches, self.validations = [], [], None, [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append(batch)
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self.rows.append([])
        self.rows[-1] += [row for row in batch["row"].tolist() if row >= 0]
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 and "train/loss" in trainer.callback_metrics:
            self.losses.append(trainer.callback_metrics["train/loss"].item())

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.gradients is None:
            self.gradients = {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}

    def on_validation_end(self, trainer, module):
        self.validations.append(trainer.global_step)


def fit(module, data, callbacks=(), ckpt_path=None, **options):
    watch = Watch()
    trainer(callbacks=[watch, *callbacks], **options).fit(module, datamodule=data, ckpt_path=ckpt_path)
    return watch


def predict(module, data, **options):
    results = [result for batch in trainer(**options).predict(module, datamodule=data) for result in batch]
    return sorted(results, key=lambda result: result["index"])


def validate(module, data, **options):
    return {k[4:]: v for k, v in trainer(**options).validate(module, datamodule=data, verbose=False)[0].items()}


def stock_logprobs(model, tokens):
    """The log-prob of each supervised token, from a stock forward over this sequence alone."""
    ids = torch.tensor(tokens.ids.tolist(), device=model.device)
    logprobs = model(ids[None], use_cache=False).logits[0, -len(ids) : -1].float().log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[torch.tensor(tokens.supervised[1:].tolist()), 0]


def sequences_of(data, batch, split="train"):
    """A batch's sequences in its own order, looked up in the dataset."""
    found = [data.dataset(split)[index].sequences for index in batch["index"].tolist()]
    return [own[k] for k in range(max(map(len, found))) for own in found if k < len(own)]


def gradients(model):
    """Takes the gradients out of a model."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def perturb(model, scale=0.02):
    """Changes every trainable weight in memory, in the same way on every rank."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += scale * torch.randn(weight.shape, generator=generator)


def with_own_head(module):
    """Loads a module and changes its weights, since a head that is as it was drawn may not predict."""
    module.configure_model()
    perturb(module)
    return module


def save_classifier(folder, name, outputs=1):
    """The named model with a head in its files."""
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=outputs).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for _, tensor in sorted(tensors.items())])


def distance(got, expected):
    """The relative error between two dicts of tensors with the same keys."""
    assert got.keys() == expected.keys()
    return ((flat(got) - flat(expected)).norm() / flat(expected).norm()).item()
