"""Training runs that give the same result on any hardware. Run as a script, it is one rank of two."""

import os
import sys
from datetime import timedelta
from unittest import mock

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from datamodules import GroupDM, PreferenceDM, SupervisedDM
from datamodules.core.ranks import gathered
from packlight.model_view import ModelView
from tasks import DPO, SFT, Backbone, Distill, RewardModel, ShardedStrategy
from tasks.commands.subcommands import Commands
from tasks.weights.sharding import shard
from tests.helpers import LAYOUTS, fit, pairs, perturb, read_jsonl, sample, trainer, wide_group
from tests.meters import cost
from tests.tasks_table import OTHER_PAIRINGS, TASKS, Undeclared


class Mine(LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch):
        logits = self.model(batch["input_ids"], batch["attention_mask"]).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum")
        return loss * batch["loss_scale"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def weights(module):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in module.state_dict().items()}


def hardware(ranks, strategy="ddp"):
    return {"devices": ranks, "strategy": strategy if ranks > 1 else "auto"}


def training(name, ranks, accumulation, in_turn=None):
    """A global batch of 8 over 17 rows, so that the last step has one example.

    Every task runs in every layout. With `in_turn`, the tasks take the layouts in turn, from that one on. That is for
    ranks alone and for accumulation alone, since the run with both tries every combination. Without
    ALL_CASES, every run takes the same turns.
    """
    in_turn = in_turn if os.environ.get("ALL_CASES") else 0
    results, layouts = {}, [*LAYOUTS, "max_tokens"]
    for number, (task, (data_class, model_class, rows)) in enumerate(TASKS.items()):
        for layout in layouts if in_turn is None else [layouts[(in_turn + number) % len(layouts)]]:
            size = {"packing": layout, "batch_size": 8 // (ranks * accumulation)}
            steps = {"accumulate_grad_batches": accumulation, "max_epochs": 2}
            if layout == "max_tokens":
                size, steps["accumulate_grad_batches"] = {"max_tokens": 170}, 4 // ranks
            module = model_class(lr=1e-3)
            data = data_class(name, rows()[:17], val_fraction=0, **size)
            results[task, layout] = (
                fit(module, data, gradient_clip_val=1.0, **steps, **hardware(ranks)).losses,
                weights(module),
            )
    module, data = Mine(name), SupervisedDM(name, sample("supervised")[:17], batch_size=8 // (ranks * accumulation))
    fit(module, data, accumulate_grad_batches=accumulation, **hardware(ranks))
    return results | {("mine", "auto"): ([], weights(module))}


def other_pairings(name, ranks, accumulation):
    """These take the layouts in turn."""
    results = {}
    for layout, (task, (data_class, model_class, rows)) in zip(LAYOUTS, OTHER_PAIRINGS.items(), strict=True):
        module = model_class(lr=1e-3)
        data = data_class(name, rows(), val_fraction=0, packing=layout, batch_size=4 // (ranks * accumulation))
        results[task] = (
            fit(module, data, accumulate_grad_batches=accumulation, **hardware(ranks)).losses,
            weights(module),
        )
    return results


def sampled(name, ranks, strategy="ddp"):
    """The lines that the command writes, and their log-probs. The ranks have different numbers of batches."""
    data, output = PreferenceDM(name, predict_data=pairs(3), batch_size=1), f"samples-{ranks}-{strategy == 'ddp'}.jsonl"
    commands = Commands(accelerator="cpu", logger=False, enable_progress_bar=False, **hardware(ranks, strategy))
    commands.generate(DPO(), data, output=output, samples=3, temperature=1.0, max_new_tokens=5)
    lines = read_jsonl(output)
    return lines, torch.tensor([n for line in lines for own in line.pop("completion_logprobs") for n in own])


def distilled(name, teacher, ranks, strategy="ddp"):
    """Each rank has a cache of its own, as on two machines."""
    cache = f"distilled-{strategy == 'ddp'}-{ranks}-{os.environ.get('RANK')}"
    data = SupervisedDM(name, sample("supervised")[:17], val_fraction=0, batch_size=8 // ranks, cache_dir=cache)
    module = Distill(teacher_name=teacher, top_k=5, lr=1e-3)
    return fit(module, data, **hardware(ranks, strategy)).losses, weights(module)


def evaluation(name, ranks):
    """Splits of 1, 3 and 7 rows. Without ALL_CASES, the tasks other than `supervised` take these in turn."""
    results, counts = {}, (1, 3, 7)
    for number, (task, (data_class, model_class, rows)) in enumerate(TASKS.items()):
        for count in counts if os.environ.get("ALL_CASES") or task == "supervised" else [counts[number % 3]]:
            module = model_class(**{"max_new_tokens": 3} if model_class is SFT else {})
            data = data_class(name, None, *[rows()[:count]] * 3, batch_size=2)
            run = trainer(**hardware(ranks))
            metrics = run.validate(module, data, verbose=False)[0] | run.test(module, data, verbose=False)[0]
            if module.head_size():  # A head that is as it was drawn may not predict.
                perturb(module)
            lines = [line for own in gathered(run.predict(module, data)) for batch in own for line in batch]
            results[task, count] = metrics, sorted(lines, key=lambda line: line["row"])
    return results


def resumable(name, ranks, folder, ckpt_path=None, strategy="ddp", precision=None, tokens=None, **options):
    module = DPO(lr=1e-3, schedule="linear", **options)
    data = PreferenceDM(
        name, pairs(21), pairs(3), batch_size=8 // ranks, cache_dir=f"{folder}/cache", special_tokens=tokens
    )
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    settings = {"max_epochs": 2, "enable_checkpointing": True, "gradient_clip_val": 1.0, **hardware(ranks, strategy)}
    losses = fit(module, data, [saver], ckpt_path, precision=precision, **settings).losses
    module.export(f"{folder}/model")
    return losses, weights(module)


def with_new_tokens(name, ranks, strategy="ddp"):
    """One token is new, and the other is the stop token, so its row has a gradient from both sides."""
    folder = f"tokens-{ranks}-{strategy == 'ddp'}"
    run = resumable(name, ranks, folder, strategy=strategy, tokens=["<|im_end|>", "<|tool|>"], lora_rank=2)
    return run, folder


def by_subset(name, ranks):
    """The subset `b` has one row, so one of two ranks never sees it."""
    rows = [row | {"kind": "b" if at == 4 else "ac"[at % 2]} for at, row in enumerate(pairs(10))]
    data, output = PreferenceDM(name, val_data=rows, batch_size=2, metrics_by="kind"), f"subsets-{ranks}.jsonl"
    commands = Commands(accelerator="cpu", logger=False, enable_progress_bar=False, **hardware(ranks))
    return commands.validate(RewardModel(), data, output=output, verbose=False)[0], read_jsonl(output)


def reference_share(name):
    """How many pairs this rank puts through the reference."""
    counts, original = [], Backbone.logprobs

    def counting(backbone, batch):
        counts.append(0 if torch.is_grad_enabled() else len(batch["row"]))
        return original(backbone, batch)

    Backbone.logprobs = counting
    fit(DPO(), PreferenceDM(name, pairs(32), val_fraction=0, cache_dir="fresh"), **hardware(2))
    Backbone.logprobs = original
    return gathered(sum(counts))


def in_parts(name, ranks, strategy="ddp", limit=0, model_class=DPO):
    """The ranks have different numbers of parts, and one has an example that is above the limit by itself."""
    rows = [*pairs(14), {"prompt": "q", "chosen": "red " * 55, "rejected": "stone " * 30}]
    module = model_class(lr=1e-3, forward_tokens=limit, gradient_checkpointing=model_class is DPO)
    cache = f"parts-{ranks}-{strategy == 'ddp'}"
    data = PreferenceDM(name, rows, rows[-3:], batch_size=4 // ranks, cache_dir=cache, chat_template="none")
    return fit(module, data, accumulate_grad_batches=2, **hardware(ranks, strategy)).losses, weights(module)


def wide_groups(name, ranks, strategy="ddp", limit=0):
    """Three groups whose prompts alone fill the limit. Gives the gradient, and the step's products and peak memory."""
    data = GroupDM(name, list(map(wide_group, range(3))), val_fraction=0, batch_size=4 // ranks)
    gradients, meter = cost(RewardModel(forward_tokens=limit), data, **hardware(ranks, strategy))
    whole = {key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in gradients.items()}
    return whole, gathered((meter.products, meter.peak))


def sharded_after_validation(name):
    """Lightning evaluates in inference mode under any backend but gloo, so it is not told which one this is."""
    module, devices = DPO(lr=1e-3), []
    with (
        mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False),
        mock.patch("tasks.base.shard", lambda model, *a: devices.append(model.device.type) or shard(model, *a)),
    ):
        run = trainer(**hardware(2, ShardedStrategy(timedelta(minutes=5))), precision="bf16-mixed")
        data = PreferenceDM(name, pairs(16), pairs(3), batch_size=4)
        run.validate(module, data, verbose=False)
        run.fit(module, data)
    return run.global_step, gathered(devices[0]), ModelView(module.backbone).gathered_dtype


def sharded_generation(name):
    data = SupervisedDM(name, predict_data=sample("supervised")[:3], batch_size=2)
    batches = trainer(**hardware(2, ShardedStrategy())).predict(SFT(max_new_tokens=3), data)
    return sorted((line for own in gathered(batches) for batch in own for line in batch), key=lambda line: line["row"])


if __name__ == "__main__":
    shallow, model_name, lora = *sys.argv[1:], {"lora_rank": 2, "gradient_checkpointing": True}
    found = {
        "2x4": training(shallow, 2, 1, in_turn=2),
        "2x2x2": training(shallow, 2, 2),
        "other pairings": other_pairings(shallow, 2, 2),
        "sampled": [sampled(shallow, 2), sampled(shallow, 2, ShardedStrategy())],
        "distilled": [distilled(shallow, model_name, 2), distilled(shallow, model_name, 2, ShardedStrategy())],
        "evaluation": evaluation(shallow, 2),
        "reference": reference_share(model_name),
        "ddp": resumable(model_name, 2, "ddp"),
        "ddp resumed": resumable(model_name, 2, "ddp-resumed", "one/step=2.ckpt"),
        "fsdp": resumable(model_name, 2, "fsdp", strategy=ShardedStrategy()),
        "fsdp resumed": resumable(model_name, 2, "fsdp-resumed", "one/step=2.ckpt", ShardedStrategy()),
        "fsdp lora": resumable(model_name, 2, "lora", strategy=ShardedStrategy(), **lora),
        "fsdp lora resumed": resumable(model_name, 2, "lora-resumed", "lora/step=2.ckpt", ShardedStrategy(), **lora),
        "tokens": [with_new_tokens(model_name, 2), with_new_tokens(model_name, 2, ShardedStrategy())],
        "subsets": by_subset(shallow, 2),
        "ddp in parts": [in_parts(model_name, 2, "ddp", 60, cls) for cls in (DPO, Undeclared)],
        "fsdp in parts": [in_parts(model_name, 2, ShardedStrategy(), 60, cls) for cls in (DPO, Undeclared)],
        "fsdp own limits": in_parts(model_name, 2, ShardedStrategy(), 60 + 1000 * int(os.environ["RANK"])),
        "ddp wide groups": [wide_groups(model_name, 2, "ddp", limit) for limit in (0, 300)],
        "fsdp wide groups": [wide_groups(model_name, 2, ShardedStrategy(), limit) for limit in (0, 300)],
        "fsdp bf16": resumable(shallow, 2, "bf16", None, ShardedStrategy(), "bf16-true"),
        "fsdp bf16 resumed": resumable(shallow, 2, "bf16-resumed", "bf16/step=2.ckpt", ShardedStrategy(), "bf16-true"),
        "fsdp mixed lora": resumable(shallow, 2, "mixed", None, ShardedStrategy(), "bf16-mixed", **lora),
        "fsdp after validation": sharded_after_validation(shallow),
        "fsdp generation": sharded_generation(shallow),
        "process groups": len(torch.distributed.distributed_c10d._world.pg_map),
    }
    if os.environ["RANK"] == "0":
        torch.save(found, "found.pt")
