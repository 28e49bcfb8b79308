"""The preference losses. Inputs and results have one number for each pair."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sigmoid_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Bradley-Terry, where each label is wrong with probability `label_smoothing`."""
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def hinge_loss(margin: Tensor) -> Tensor:
    return torch.relu(1 - margin)


def ipo_loss(gap: Tensor, beta: float) -> Tensor:
    return (gap - 1 / (2 * beta)) ** 2


def log_odds(logprob: Tensor) -> Tensor:
    return logprob - torch.log(-torch.expm1(logprob.clamp(max=-1e-7)))


def inpo_loss(policy: Tensor, reference: Tensor, previous: Tensor, eta: float, ratio: float) -> Tensor:
    """Each input is log p(chosen) - log p(rejected)."""
    anchor = ratio * reference + (1 - ratio) * previous
    return (policy - anchor - 1 / (2 * eta)) ** 2
