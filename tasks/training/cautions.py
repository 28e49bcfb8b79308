"""Warns of runs that would end well and still not do what the user meant."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from datamodules import BaseDM, Batch, Needs
from tasks.backbone.sequences import on_host
from tasks.backbone.view import ModelView
from tasks.weights.lora import has_frozen_experts
from tasks.weights.vocabulary import seems_untrained


def report_frozen_parts(model: Any, data: BaseDM, needs: Needs, has_merged_adapter: bool) -> None:
    """Tells the user, before a LoRA run trains, of frozen weights that the run may need."""
    if has_merged_adapter:
        data.notices.once(
            "The starting adapter has been merged into its base, so this run can be exported only as a whole model. "
            "A run continues an adapter only if that is plain LoRA, and its rank is at most lora_rank."
        )
    if has_frozen_experts(model):
        data.notices.once("LoRA leaves out this mixture's experts, whose weights are fused. They stay frozen.")
    head, text = model.get_output_embeddings(), data.tokenization
    if not needs.predicts_tokens or head is None or hasattr(head, "lora_A") or text.stop_problem:
        return
    stop = text.codec.eos_id if text.encoder.verbatim else text.stop_ids[-1]
    rows = getattr(getattr(head, "token_adapter", None), "token_indices", {})
    if any(stop in ids for ids in rows.values()):
        return
    known = getattr(model.generation_config, "eos_token_id", None)
    is_foreign = stop not in (*(known if isinstance(known, list) else [known]), text.codec.eos_id)
    if is_foreign or (not ModelView(model).is_sharded and seems_untrained(model, stop)):
        token = text.codec.tokenizer.convert_ids_to_tokens(stop)
        rank_zero_warn(
            f"This model seems never to have learned the stop token {token}, and LoRA does not train a token's row, so "
            f"its replies may never end. To train that row, give --data.special_tokens '[\"{token}\"]'."
        )


@contextmanager
def watching_groups(batch: Batch, data: BaseDM) -> Iterator[Batch]:
    """Gives a batch for the loss to read. Afterwards it warns if that holds groups, and their scores were not read."""
    if "ordered_pairs" not in batch or data.batch_loaders.needs.select is not None:
        yield batch
        return
    watched = _WatchedBatch(batch)
    yield watched
    if not watched.read & {"ordered_pairs", "answer_scores"}:
        rank_zero_warn(
            "This loss never read which of a group's answers are better. `chunk(2)` gives a pair's chosen and rejected "
            "replies, but a group's answers are in input order. Read the batch with tasks.Groups."
        )


class _WatchedBatch(dict[str, Any]):
    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)


def warn_of_other_term_count(batch: Batch, data: BaseDM, losses: Tensor) -> None:
    """Warns of losses that `loss_scale` does not fit, because the logged mean would still look right."""
    if "train" not in data.served_splits:
        return
    examples = map(data.prepared_splits["train"].example, on_host(batch["index"]).tolist())
    if (terms := data.batch_loaders.collate_fn("train").count_terms(examples)) != losses.numel():
        rank_zero_warn(
            f"outcome gave {losses.numel()} losses for a batch of {terms} loss terms, so the gradient is not that "
            "of their mean. Give Outcome one loss for each term. For a loss on each target, set batch_needs to "
            "Needs(loss_term='target'), or make the dataset's `weight` its number of targets."
        )
