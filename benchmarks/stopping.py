"""How often a base model ends its reply by itself in stock `generate`, before and after SFT with LoRA and ChatML."""

import argparse
import tempfile
from typing import Any

import torch
from lightning.pytorch import Trainer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import common
from datamodules import SupervisedDM
from tasks import SFT


def _stopped(folder: str, prompts: list[str], limit: int) -> int:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(folder)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    replies = model.generate(**inputs, max_new_tokens=limit)[:, inputs["input_ids"].shape[1] :]
    return int(torch.isin(replies, torch.tensor(model.generation_config.eos_token_id)).any(1).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="pairs, whose last questions and short chosen replies are trained on")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max_new_tokens", type=int, default=64)
    options = parser.parse_args()
    pairs = common.usable_rows(options.file, "dpo", common.SMOL, None)
    rows = [{"prompt": pair["prompt"][-1:], "completion": pair["chosen"]} for pair in pairs]
    data = SupervisedDM(options.model, rows, chat_template="chatml", val_fraction=0.25, max_length=80, overlong="drop")
    held_out = data.dataset("val")
    prompts = [held_out[index].prompt for index in range(len(held_out))]
    results = []
    for epochs in (0, options.epochs):
        module = SFT(lr=options.lr, lora_rank=16)
        Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(
            module, data
        )
        with tempfile.TemporaryDirectory() as scratch:
            module.export(folder := f"{scratch}/model")
            results.append(
                [module.global_step, f"{_stopped(folder, prompts, options.max_new_tokens)} of {len(prompts)}"]
            )
    common.print_table(["steps", "held-out prompts on which it stops"], results)


if __name__ == "__main__":
    main()
