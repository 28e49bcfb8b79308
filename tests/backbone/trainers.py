"""Stock trainers, run with and without `share_prefixes`. Run as a script, it is one rank of two."""

import sys
from pathlib import Path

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


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append({name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.grad is not None})


def build(name, folder, lora, **options):
    transformers.set_seed(0)
    tokenizer, rows = AutoTokenizer.from_pretrained(folder), pairs(16)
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
        return transformers.Trainer(model, transformers.TrainingArguments("out", **settings), collator, texts)
    import trl  # The plain trainer also runs where TRL is not installed.
    from peft import LoraConfig

    more = {"peft_config": LoraConfig(target_modules="all-linear")} if lora else {}
    if name == "DPO" and not settings["use_cpu"]:  # TRL would fetch kernels from the hub for a reference of its own.
        more["ref_model"] = auto.from_pretrained(folder, use_kernels=False)
    if name == "GRPO":
        settings |= {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6, "beta": 0.1}
        more["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    elif name in ("KTO", "SFT"):
        rows = [{key: row[key] for key in row if name == "KTO" or key != "label"} for row in answers]
    config, rows = getattr(trl, f"{name}Config")("out", **settings), datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=rows, processing_class=tokenizer, **more)


def check_same_training(name, folder, lora=False, **options):
    """Two steps have the same losses and gradients with the call, and compute fewer token slots."""
    runs = []
    for is_shared in (False, True):
        trainer, watch, slots = build(name, folder, lora, **options), Gradients(), []
        perturb(trainer.model.cpu())
        trainer.model.to(trainer.args.device)
        trainer.add_callback(watch)
        layer = next(module for module in trainer.model.modules() if type(module) is torch.nn.Linear)
        layer.forward = lambda hidden, stock=layer.forward, slots=slots: (
            slots.append(hidden.shape[:2].numel() * torch.is_grad_enabled()) or stock(hidden)
        )
        (share_prefixes(trainer) if is_shared else trainer).train()
        runs.append(([log["loss"] for log in trainer.state.log_history if "loss" in log], watch.steps, sum(slots)))
    (losses, expected, more), (got, gradients, fewer) = runs
    torch.testing.assert_close(got, losses, rtol=1e-4, atol=1e-5)
    errors = list(map(distance, gradients, expected))
    assert len(errors) == 2 and max(errors) < 1e-4 and fewer < more, (errors, fewer, more)
    return trainer


if __name__ == "__main__":
    for name in TRAINERS:
        is_lora = name in ("Reward", "GRPO")
        trainer = check_same_training(name, sys.argv[1], is_lora, ddp_backend="gloo", gradient_checkpointing=is_lora)
        Path(f"{name}-{trainer.args.process_index}-of-{trainer.args.world_size}").touch()
