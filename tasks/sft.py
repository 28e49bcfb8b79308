"""Supervised fine-tuning."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from datamodules.batching.collator import Batch
from datamodules.errors import check_at_least
from datamodules.gsm8k import exact_match
from tasks.backbone.model import Read
from tasks.base import BaseTask
from tasks.metrics import Outcome
from tasks.pairing import Needs


class SFT(BaseTask):
    """Trains a language model on the supervised tokens, and generates greedily."""

    _needs = Needs(predicts_tokens=True)

    def __init__(self, *args: Any, max_new_tokens: int = 256, **kwargs: Any) -> None:
        """
        Args:
            max_new_tokens: The most tokens in a generated reply.
        """
        check_at_least(1, max_new_tokens=max_new_tokens)
        super().__init__(*args, **kwargs)

    def outcome(self, batch: Batch) -> Outcome:
        if "answers" in batch:
            matches = list(map(exact_match, self._generate(batch), batch["answers"]))
            return Outcome(None, {"exact_match": torch.tensor(matches, device=self.device)})
        read = Read(batch["target_index"], batch["target_ids"], rank=not self.training)
        logprobs, likeliest = self.backbone(batch, read).unbind(1)
        return Outcome(-logprobs, {"accuracy": likeliest} if read.rank else {})

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return {"logprob": self.logprobs(batch)} if len(batch["target_ids"]) else {"generation": self._generate(batch)}

    def _summarize(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        return {**metrics, "perplexity": metrics["loss"].exp()} if "loss" in metrics else metrics

    def _generate(self, batch: Batch) -> list[str]:
        text = self._data._text
        stops = text._stop_ids()
        config = GenerationConfig(
            max_new_tokens=min(self._options.max_new_tokens, text._codec.model_limit - text._prompt_limit),
            do_sample=False,
            repetition_penalty=1.0,  # A model's own default would count the padding as repeats.
            eos_token_id=stops,
            pad_token_id=stops[0],
            use_cache=True,
        )
        rows = self.backbone.generate(batch, config, synced_gpus=self.device_mesh is not None).cpu().numpy()
        return [self._data.tokenizer.decode(row[np.isin(row, stops).cumsum() == 0]) for row in rows]
