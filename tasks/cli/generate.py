"""What the `generate` command runs in place of the user's DataModule, and of the model's `predict_step`."""

from collections.abc import Callable
from typing import Any

from datamodules import BaseDM, Batch, Needs, TokenCollator
from datamodules.store.cache import code_digest
from datamodules.store.generation import PromptDataset
from tasks.backbone.sampling import Sampling, replies_to
from tasks.base import BaseTask


class PromptDM(BaseDM):
    """Serves another DataModule's `predict_data` as prompts, whatever the model would ask of labelled batches."""

    dataset_class = PromptDataset
    collator_class = TokenCollator

    def __init__(self, *args: Any, task: type, task_options: dict[str, Any], code: str, **kwargs: Any) -> None:
        """The dataset gets these as its options, which also puts them in the cache's key."""
        super().__init__(*args, **kwargs)

    def declare_needs(self, needs: Needs) -> None:
        super().declare_needs(Needs())


def prompts_of(data: BaseDM) -> PromptDM:
    task = data.dataset_class
    prompts = PromptDM(task=task, task_options=data.task_options, code=code_digest(task), **vars(data.base_options))
    prompts.bundled_sample = data.bundled_sample  # type: ignore[misc]
    return prompts


def sampling_step(model: BaseTask, data: PromptDM, max_new_tokens: int, sampling: Sampling) -> Callable[..., Any]:
    def predict_step(batch: Batch, batch_idx: int = 0) -> list[dict[str, Any]]:
        replies = replies_to(model.backbone, data, batch, max_new_tokens, sampling)
        lines = []
        for at, (row, index) in enumerate(zip(batch["row"].tolist(), batch["index"].tolist(), strict=True)):
            texts, flags = zip(*replies[at * sampling.samples : (at + 1) * sampling.samples], strict=True)
            lines.append({"row": row, "index": index, "completions": list(texts), "unfinished": list(flags)})
        return [] if batch["filler"] else lines

    return predict_step
