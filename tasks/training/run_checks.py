"""Catches runs that would finish without an error but not do what the user meant."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules import BaseDM, Batch, Needs, PacklightError
from packlight.backbone import Backbone
from packlight.batch_helpers import on_host
from packlight.model_view import ModelView
from tasks.weights.lora import has_frozen_experts
from tasks.weights.model_spec import ModelChanges
from tasks.weights.model_weights import ModelWeights
from tasks.weights.token_embeddings import StopToken


class WrongTermCount(PacklightError):
    """A loss has another number of terms than its batch was scaled for."""


def report_frozen_parts(model: Any, data: BaseDM, needs: Needs, model_changes: ModelChanges) -> None:
    """Tells the user, before a LoRA run trains, of frozen weights that the run may need."""
    if model_changes.has_merged_adapter:
        data.notices.once(
            "The starting adapter has been merged into its base, so this run can be exported only as a whole model. "
            "A run continues an adapter only if that is plain LoRA, and its rank is at most lora_rank."
        )
    if has_frozen_experts(model):
        data.notices.once("LoRA leaves out this mixture's experts, whose weights are fused. They stay frozen.")
    head, stop = model.get_output_embeddings(), StopToken.of(data.tokenization)
    if not needs.predicts_tokens or head is None or hasattr(head, "lora_A"):
        return
    token = data.tokenizer.convert_ids_to_tokens(stop.id)
    if stop.id == model_changes.unlearned_stop:
        data.notices.once(f"This model never learned the stop token {token}, so its row is trained with the adapters.")
    elif stop.id not in model_changes.tokens and not ModelView(model).is_sharded and stop.needs_training(model):
        rank_zero_warn(
            f"These adapters were set up without the row of the stop token {token}, which this model seems never to "
            "have learned, so its replies may never end. A new run from this one's export trains that row."
        )


def check_head(weights: ModelWeights, backbone: Backbone, is_predicting: bool) -> None:
    """Refuses to predict with an untrained head. Evaluating one gives a baseline, so that only gets a warning."""
    if weights.has_random_head(backbone):
        problem = f"{weights.name} has no trained head of size {weights.model_spec.outputs}, so its scores are random."
        if is_predicting:
            raise PacklightError(f"{problem} Give --ckpt_path, or an exported model.")
        rank_zero_warn(f"{problem} They can serve only as a baseline.")


@contextmanager
def checking_read_keys(batch: Batch, data: BaseDM) -> Iterator[Batch]:
    """Yields a batch that records reads. Refuses a loss that ignores a group's scores, and logs unread margins."""
    has_scores = "ordered_pairs" in batch and data.batch_loaders.needs.select is None
    has_margins = (
        "margin" in batch and "train" in data.served_splits and data.prepared_splits["train"].values("margin").any()
    )
    if not (has_scores or has_margins):
        yield batch
        return
    watched = _WatchedBatch(batch)
    yield watched
    if has_margins and "margin" not in watched.read:
        data.notices.once("This column holds values but is not read by this model's loss: margin.")
    if has_scores and not watched.read & {"ordered_pairs", "answer_scores"}:
        raise PacklightError(
            "This loss never read which of a group's answers are better. `chunk(2)` gives a pair's chosen and rejected "
            "replies, but a group's answers are in input order. Read the batch with tasks.Groups."
        )


class _WatchedBatch(dict[str, Any]):
    """A batch that records which of its keys are read."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def check_term_count(data: BaseDM, index: Tensor, count: Tensor | int) -> None:
    """Refuses losses that `loss_scale` does not fit, because the logged mean would still look right."""
    if "train" not in data.served_splits:
        return
    examples = map(data.prepared_splits["train"].example, on_host(index).tolist())
    if (terms := data.batch_loaders.collate_fn("train").count_terms(examples)) != count:
        raise WrongTermCount(
            f"outcome gave {int(count)} losses for a batch of {terms} loss terms, so the gradient is not that "
            "of their mean. Give Outcome one loss for each term. For a loss on each target, set batch_needs to "
            "Needs(loss_term='target'), or make the dataset's `weight` its number of targets."
        )
