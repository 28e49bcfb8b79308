"""A callback that prints and saves a policy's replies to fixed prompts during training."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules import Batch, PacklightError, Tokens, check_at_least
from datamodules.core.atomic_writes import replacing
from packlight.batches import Padding, lay_out
from packlight.errors import printable
from packlight.model_view import ModelView
from tasks.backbone.sampling import Sampling, replies_to
from tasks.base import BaseTask

REPLIES_FILE = "replies.jsonl"
_CHARS_PRINTED = 200


class SampleReplies(Callback):
    """Answers a few fixed prompts greedily before training and at each validation, and writes `replies.jsonl`."""

    def __init__(self, prompts: list[str] | None = None, count: int = 3, max_new_tokens: int = 64) -> None:
        """
        Args:
            prompts: What the user says; by default some prompts of the validation rows, or else of the training rows.
            count: How many prompts are taken from the rows.
            max_new_tokens: The most tokens in a reply.
        """
        check_at_least(1, count=count, max_new_tokens=max_new_tokens)
        self._given, self._count, self._max_new_tokens = prompts, count, max_new_tokens
        self._sampled_at: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not (isinstance(pl_module, BaseTask) and pl_module.batch_needs.predicts_tokens):
            raise PacklightError(
                f"SampleReplies needs a language model such as DPO or SFT, not a {type(pl_module).__name__}."
            )
        self._is_fit, self._sampled_at = stage == "fit", None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.global_step:
            self._sample(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._sample(trainer, pl_module)

    on_train_end = on_validation_end

    def _sample(self, trainer: Trainer, module: BaseTask) -> None:
        step, data = trainer.global_step, module.attached_data()
        if not self._is_fit or trainer.sanity_checking or self._sampled_at == step:
            return
        self._sampled_at, prompts = step, self._prompts(module)
        with trainer.precision_plugin.forward_context(), ModelView(module.backbone.model).evaluating():
            replies = replies_to(module.backbone, data, _prompt_batch(prompts), self._max_new_tokens, Sampling())
        texts = self._given or [data.tokenizer.decode(tokens.ids) for tokens in prompts]
        lines = [
            {"step": step, "prompt": text, "reply": reply.text, "unfinished": reply.is_unfinished}
            for text, reply in zip(texts, replies, strict=True)
        ]
        said = (f"  {text[-_CHARS_PRINTED:]!r}\n    {reply.text!r}" for text, reply in zip(texts, replies, strict=True))
        rank_zero_info(printable("\n".join([f"\nReplies after step {step}:", *said])))
        if trainer.is_global_zero:
            _save_replies(Path(trainer.default_root_dir, REPLIES_FILE), lines, step)

    def _prompts(self, module: BaseTask) -> list[Tokens]:
        data = module.attached_data()
        encoder = data.tokenization.encoder
        if self._given:
            return list(map(encoder.prompt, self._given))
        dataset, found = data.dataset("val" if data.has_split("val") else "train"), {}
        for index in np.random.default_rng(0).permutation(len(dataset))[: 20 * self._count]:
            tokens = dataset[index].sequences[0]
            ids = tokens.ids[: tokens.supervised.argmax() if tokens.supervised.any() else None][-encoder.prompt_limit :]
            found[ids.tobytes()] = Tokens(ids, np.zeros(len(ids), np.bool_))
        return list(found.values())[: self._count]


def _prompt_batch(prompts: list[Tokens]) -> Batch:
    ids, supervised = [tokens.ids for tokens in prompts], [tokens.supervised for tokens in prompts]
    inputs, arrays = lay_out(ids, supervised, "padded", Padding(left=True), predicts_tokens=True)
    numbers = torch.arange(len(prompts))
    return inputs | {k: torch.from_numpy(v) for k, v in arrays.items()} | {"row": numbers, "sequence_example": numbers}


def read_replies(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def _save_replies(path: Path, lines: list[dict[str, Any]], step: int) -> None:
    """Adds one step's replies to the file. Those of later steps, from an attempt that was rolled back, are dropped."""
    try:
        earlier = [line for line in (read_replies(path) if step else ()) if line["step"] < step]
        with replacing(path, "w", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for line in (*earlier, *lines))
    except (PacklightError, OSError, ValueError) as error:
        rank_zero_warn(f"The replies could not be kept: {error}")
