"""Checks an export: the trained model and the written one must give the same outputs on a few tokens."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packlight.errors import PacklightError
from packlight.model_view import ModelView

EXACT, ROUNDED = 1e-3, 0.25
"""The greatest error in float32, and the greatest root mean square error if weights or arithmetic are coarser. Both
are shares of the outputs' standard deviation, or of 1 if that is less."""
_SEQUENCES, _TOKENS = 3, 12


class Probe:
    """Holds a model's outputs: a language model's log-probs at every position, or a classifier's scores."""

    def __init__(self, model: Any, tokens: Collection[int]) -> None:
        """Runs the model on a few sequences of random ids, which include the `tokens` whose rows were trained."""
        view = ModelView(model)
        size, limit = view.config.vocab_size, getattr(view.config, "max_position_embeddings", None) or 0
        ordinary = np.setdiff1d(np.arange(size // 8, size // 2), [view.pad_id])
        ids = np.random.default_rng(0).choice(ordinary, (_SEQUENCES, min(_TOKENS, limit) if limit > 0 else _TOKENS))
        for at, token in enumerate(sorted(tokens)[: ids[:, 1:-1].size]):
            ids[at % _SEQUENCES, 1 + at // _SEQUENCES] = token
        self._ids, self._is_coarse = torch.from_numpy(ids), is_coarse(model)
        self._expected = self._outputs(model)

    def check(self, model: Any, is_rounded: bool = False) -> Tensor:
        """Raises `PacklightError` unless `model` reproduces the stored outputs. Returns the absolute errors."""
        got, expected = self._outputs(model), self._expected
        if got.shape != expected.shape:
            raise mismatch(f"it gives {got.shape[-1]} outputs where the trained model gives {expected.shape[-1]}")
        errors, is_loose = (got - expected).abs(), is_rounded or self._is_coarse or is_coarse(model)
        error = errors.square().mean().sqrt() if is_loose else errors.max()
        bound = (ROUNDED if is_loose else EXACT) * max(1.0, float(expected.std()))
        if not error <= bound:
            remedy = " A higher --dtype would round less." * is_rounded
            raise mismatch(f"its outputs differ from the trained model's by {error:.3g}, above {bound:.3g}", remedy)
        return errors

    def _outputs(self, model: Any) -> Tensor:
        view = ModelView(model)
        with view.evaluating(), torch.autocast(view.device.type, enabled=False):
            logits = torch.cat([model(input_ids=ids[None].to(view.device)).logits.float().cpu() for ids in self._ids])
        return logits if view.is_classifier else logits.log_softmax(-1)


def is_coarse(model: Any) -> bool:
    """Whether the model computes in less than float32. A GPU may do so with float32 weights, and so may 8-bit ones."""
    has_halves = any(weight.dtype in (torch.bfloat16, torch.float16, torch.int8) for weight in model.parameters())
    return has_halves or ModelView(model).device.type != "cpu"


def mismatch(symptom: str, remedy: str = "") -> PacklightError:
    return PacklightError(
        f"The export failed its check: {symptom}. Nothing was written, and the checkpoint is untouched."
        + (remedy or " Changes to the model other than its weights, such as hooks or new layers, cannot be exported.")
    )
