"""Measures what a run logs of its progress: gradient norm, tokens per second and tokens saved by prefix sharing."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from datamodules import Batch
from packlight.batch_helpers import on_host, to_device
from packlight.image_batches import computed_tokens
from packlight.model_view import ModelView
from tasks.metrics import MetricAccumulator


def clip_gradients(weights: Iterable[nn.Parameter], limit: float, algorithm: Any) -> Tensor:
    """Clips the gradients, and returns their norm before clipping. Lightning's clipping refuses fused optimizers."""
    weights = [weight for weight in weights if weight.grad is not None]
    norm = nn.utils.get_total_norm([weight.grad for weight in weights])  # type: ignore[misc]
    if limit and algorithm == "value":
        nn.utils.clip_grad_value_(weights, limit)
    elif limit:
        nn.utils.clip_grads_with_norm_(weights, limit, norm)
    return (norm.full_tensor() if isinstance(norm, DTensor) else norm).float()


class Throughput:
    """Counts tokens from the host's copy of each batch, so that no step waits for the device before it has to."""

    def __init__(self) -> None:
        self._since: float | None = None

    def begin_batch(self) -> None:
        self._since = self._since or time.perf_counter()

    def pause(self) -> None:
        """Stops the clock until the next batch, so that validation and checkpointing do not count."""
        self._since = None

    def add(self, accumulator: MetricAccumulator, batch: Batch, view: ModelView) -> None:
        lengths = on_host(batch["position_ids"]).flatten()[on_host(batch["last_index"])] + 1
        padded, computed = len(lengths) * int(lengths.max()), computed_tokens(view, batch)
        counts = torch.tensor([[padded, computed], [int(lengths.sum()), len(batch["row"])]], device="cpu")
        ratio, tokens = to_device(counts * (not batch["filler"]), accumulator.totals.device)
        accumulator.add("", "token_ratio", ratio)
        accumulator.add("", "tokens_per_example", tokens)

    def end_step(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Removes the token counts from a step's `metrics`, which have waited for the device. Returns what to log."""
        if "token_ratio" not in metrics:
            return {}
        since, self._since = self._since, time.perf_counter()
        tokens = metrics.pop("tokens_per_example") * metrics["examples"]
        speed = {"tokens_per_second": tokens / (self._since - since)} if since else {}
        return speed | {"token_ratio": metrics.pop("token_ratio")}
