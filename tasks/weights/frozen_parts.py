"""Tells the user, before a LoRA run trains, of frozen weights that the run may need."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from datamodules import Needs
from datamodules.batching.loaders import Pipeline
from tasks.backbone.view import ModelView
from tasks.weights.lora import has_frozen_experts
from tasks.weights.vocabulary import seems_untrained


def report_frozen_parts(model: Any, pipeline: Pipeline, needs: Needs, has_merged_adapter: bool) -> None:
    if has_merged_adapter:
        pipeline.log.once(
            "The starting adapter has been merged into its base, so this run can be exported only as a whole model. "
            "A run continues an adapter only if that is plain LoRA, and its rank is at most lora_rank."
        )
    if has_frozen_experts(model):
        pipeline.log.once("LoRA leaves out this mixture's experts, whose weights are fused. They stay frozen.")
    head, text = model.get_output_embeddings(), pipeline.tokenization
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
