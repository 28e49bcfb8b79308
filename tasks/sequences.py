"""From values at a batch's targets to one value for each sequence, in any layout."""

import torch
from torch import Tensor

from datamodules.batching.collator import Batch
from tasks.backbone.model import Backbone, Read


def sequence_sums(batch: Batch, values: Tensor) -> Tensor:
    """Adds up values at the targets, [targets, ...], to one for each sequence."""
    sums = values.new_zeros(len(batch["last_index"]), *values.shape[1:])
    return sums.index_add(0, batch["target_sequence"], values)


def sequence_logprobs(backbone: Backbone, batch: Batch) -> Tensor:
    """[sequences], in float32."""
    return sequence_sums(batch, backbone(batch, Read(batch["target_index"], batch["target_ids"]))[:, 0])


def target_counts(batch: Batch) -> Tensor:
    """[sequences], in float32."""
    return sequence_sums(batch, torch.ones_like(batch["target_sequence"], dtype=torch.float32))
