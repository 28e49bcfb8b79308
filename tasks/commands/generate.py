"""What the `generate` command runs in place of the user's DataModule, and of the model's `predict_step`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from datamodules import BaseDM, Batch, Needs, TokenCollator
from datamodules.preparing.cache import code_digest
from datamodules.preparing.generation_dataset import PromptDataset
from packlight.model_view import ModelView
from tasks.backbone.sampling import Sampling, replies_to
from tasks.base import BaseTask
from tasks.weights.fingerprint import state_fingerprint

_REPLY_FIELDS = ("completions", "unfinished", "completion_ids", "completion_logprobs")
"""The keys of an output line that hold the fields of a `Reply`, in order."""


class PromptDM(BaseDM):
    """Serves another DataModule's `predict_data` as prompts, whatever the model would ask of labelled batches."""

    dataset_class = PromptDataset
    collator_class = TokenCollator

    def __init__(self, *args: Any, task: type, task_options: dict[str, Any], code: str, **kwargs: Any) -> None:
        """`task`, `task_options` and `code` become the dataset's options, which also puts them in the cache key."""
        super().__init__(*args, **kwargs)

    def declare_needs(self, needs: Needs) -> None:
        super().declare_needs(Needs())


def prompts_of(data: BaseDM) -> PromptDM:
    task = data.dataset_class
    prompts = PromptDM(task=task, task_options=data.task_options, code=code_digest(task), **vars(data.base_options))
    prompts.bundled_sample = data.bundled_sample  # type: ignore[misc]
    return prompts


def sampling_step(
    model: BaseTask, data: PromptDM, max_new_tokens: int, asked: Sampling, is_seeded: bool
) -> Callable[..., Any]:
    @cache
    def seeded_sampling() -> Sampling:
        """The sampling options.

        Without a seed from the user, the weights give one, so each round samples differently.
        """
        return asked if is_seeded or not asked.temperature else replace(asked, seed=_seed_of(model))

    def predict_step(batch: Batch, batch_idx: int = 0) -> list[dict[str, Any]]:
        sampling = seeded_sampling()
        replies = replies_to(model.backbone, data, batch, max_new_tokens, sampling)
        lines = []
        for at, (row, index) in enumerate(zip(batch["row"].tolist(), batch["index"].tolist(), strict=True)):
            columns = map(list, zip(*replies[at * sampling.samples : (at + 1) * sampling.samples], strict=True))
            found = dict(zip(_REPLY_FIELDS, columns, strict=True))
            lines.append({"row": row, "index": index, **found, "temperature": sampling.temperature})
        return [] if batch["filler"] else lines

    return predict_step


def _seed_of(model: BaseTask) -> int:
    return int(state_fingerprint(ModelView(model.backbone).model), 16)
