"""What the `generate` command runs in place of the user's DataModule, and of the model's `predict_step`."""

from collections.abc import Callable
from typing import Any

from datamodules import BaseDM, Batch, Needs, TokenCollator
from datamodules.base import pipeline_of
from datamodules.store.conversion import code_digest
from datamodules.store.generation import PromptDataset
from datamodules.store.splits import DATA_OPTIONS
from tasks.backbone.sampling import Sampling
from tasks.base import BaseTask
from tasks.training.generation import replies_to


class PromptDM(BaseDM):
    """Serves another DataModule's `predict_data` as prompts, whatever the model would ask of labelled batches."""

    dataset_class = PromptDataset
    collator_class = TokenCollator

    def declare_needs(self, needs: Needs) -> None:
        super().declare_needs(Needs())


def prompts_of(data: BaseDM) -> PromptDM:
    pipeline = pipeline_of(data)
    own = pipeline.task_options
    options = {name: value for name, value in pipeline.options.items() if name not in (*own, *DATA_OPTIONS)}
    prompts = PromptDM(predict_data=pipeline.catalog.specs.get("predict"), **options)
    # The dataset gets these as its options, which also puts them in the cache's key.
    prompts.hparams.update(task=data.dataset_class, options=own, code=code_digest(data.dataset_class))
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
