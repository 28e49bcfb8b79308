"""Stock trainers, run with and without `share_prefixes`. Run as a script, it is one rank of two."""

import sys
from pathlib import Path
from typing import NamedTuple

import datasets
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from packlight import share_prefixes
from tests.helpers import distance, pairs, perturb

TRAINERS = ("DPO", "Reward", "KTO", "GRPO", "SFT", "plain")


def padded(sequences, left=False, pad_id=2, positions=False):
    """A call as trainers make it. The first token of a row is no label, and neither is padding."""
    width = max(map(len, sequences))
    ids, mask = torch.full((len(sequences), width), pad_id), torch.zeros(len(sequences), width, dtype=torch.long)
    for row, sequence in enumerate(sequences):
        place = slice(width - len(sequence), width) if left else slice(len(sequence))
        ids[row, place], mask[row, place] = torch.tensor(sequence), 1
    call = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.cumsum(1) < 2, -100)}
    return call | ({"position_ids": (mask.cumsum(1) - 1) * mask} if positions else {})


class Tokens(NamedTuple):
    given: int
    computed: int
    has_gradient: bool


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append({name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.grad is not None})


def build(name, folder, lora, rows=None, more=(), **options):
    """`lora` may be a dict of its options, and `more` has further arguments for the trainer."""
    transformers.set_seed(0)
    tokenizer, rows = AutoTokenizer.from_pretrained(folder), rows or pairs(16)
    auto, head = (
        (AutoModelForSequenceClassification, {"num_labels": 1}) if name == "Reward" else (AutoModelForCausalLM, {})
    )
    model = auto.from_pretrained(folder, use_kernels=False, **head)
    settings = {"per_device_train_batch_size": 4, "max_steps": 2, "learning_rate": 0.05, "optim": "sgd", "bf16": False}
    settings |= {"logging_steps": 1, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings |= {"gradient_checkpointing": False} | options
    answers = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in rows
        for side in ("chosen", "rejected")
    ]
    if name == "plain":
        texts = datasets.Dataset.from_list([dict(tokenizer(row["prompt"] + row["completion"])) for row in answers])
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(
            model, transformers.TrainingArguments("out", **settings), collator, texts, **dict(more)
        )
    import trl  # The plain trainer also runs where TRL is not installed.
    from peft import LoraConfig

    adapter = LoraConfig(target_modules="all-linear", **lora if isinstance(lora, dict) else {})
    more = dict(more) | ({"peft_config": adapter} if lora else {})
    if name == "DPO" and not settings["use_cpu"]:  # TRL would fetch kernels from the hub for a reference of its own.
        more["ref_model"] = auto.from_pretrained(folder, use_kernels=False)
    if name in ("GRPO", "RLOO"):
        settings |= {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6, "beta": 0.1}
        settings |= options
        more.setdefault("reward_funcs", lambda completions, **_: [float(len(text)) for text in completions])
    elif name in ("KTO", "SFT"):
        rows = [{key: row[key] for key in row if name == "KTO" or key != "label"} for row in answers]
    config, rows = getattr(trl, f"{name}Config")("out", **settings), datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=rows, processing_class=tokenizer, **more)


def count_tokens(model):
    """A list that gets the tokens of each pass through the model, other than those of generation and of the proof."""
    counts, body = [], next(m for m in model.modules() if isinstance(m, transformers.PreTrainedModel)).base_model
    layer, state = next(module for module in body.modules() if type(module) is torch.nn.Linear), {}

    def leave(_, args, kwargs, output):  # A proof runs inside the call, and before the call's own pass.
        if kwargs.get("cache") is None and kwargs.get("past_key_values") is None:
            given = (args[0] if args else kwargs["input_ids"]).numel()
            counts.append(Tokens(given, state["last"], torch.is_grad_enabled()))

    stock = layer.forward
    layer.forward = lambda hidden: state.update(last=hidden.shape[:2].numel()) or stock(hidden)
    body.register_forward_hook(leave, with_kwargs=True)
    return counts


def trained(trainer, is_shared):
    """Each step's loss and gradients, and the policy's tokens in each of its calls."""
    perturb(trainer.model.cpu())
    trainer.model.to(trainer.args.device)
    trainer.add_callback(watch := Gradients())
    counts = count_tokens(trainer.model)
    (share_prefixes(trainer) if is_shared else trainer).train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log], watch.steps, counts


def check_same_training(name, folder, lora=False, most=1.0, **options):
    """The steps have the same losses and gradients with the call, and compute under `most` of the tokens."""
    losses, expected, more = trained(build(name, folder, lora, **options), False)
    got, gradients, fewer = trained(trainer := build(name, folder, lora, **options), True)
    torch.testing.assert_close(got, losses, rtol=1e-4, atol=1e-5)
    errors = list(map(distance, gradients, expected))
    more, fewer = (sum(call.computed for call in counts if call.has_gradient) for counts in (more, fewer))
    assert len(errors) == trainer.args.max_steps and max(errors) < 1e-4 and fewer < most * more, (errors, fewer, more)
    return trainer


def check_logged_ratio(name, folder, **options):
    """Each log has the ratio of the tokens that all models of all ranks were given and computed since the last."""
    trainer, expected = build(name, folder, False, **options), []
    lists = [count_tokens(model) for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tokens = torch.tensor([call[:2] for counts in lists for call in counts]).sum(0)
            expected.append(trainer.accelerator.reduce(tokens, "sum"))
            if state.is_world_process_zero and state.global_step == 2:
                trainer.log({"on one rank alone": 1.0})
                control.should_log = True

    trainer.add_callback(Watch())
    share_prefixes(trainer).train()
    logged = [log["packlight/token_ratio"] for log in trainer.state.log_history if {"loss", "train_loss"} & log.keys()]
    first, total = expected
    ratios = [(given / computed).item() for given, computed in (first, total - first, total)]
    torch.testing.assert_close(logged, ratios, rtol=1e-6, atol=0)
    assert ratios[0] > 1.1
    return trainer


if __name__ == "__main__":
    for name in TRAINERS:
        is_lora = name in ("Reward", "GRPO")
        trainer = check_same_training(name, sys.argv[1], is_lora, ddp_backend="gloo", gradient_checkpointing=is_lora)
        check_logged_ratio(name, sys.argv[1], ddp_backend="gloo")
        Path(f"{name}-{trainer.args.process_index}-of-{trainer.args.world_size}").touch()
