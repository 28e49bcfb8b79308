"""The formulas of the losses and of calibration error. A preference loss takes and gives one number for each pair."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def sigmoid_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """The Bradley-Terry loss, where each label is wrong with probability `label_smoothing`."""
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def hinge_loss(margin: Tensor) -> Tensor:
    return torch.relu(1 - margin)


def ipo_loss(gap: Tensor, beta: float) -> Tensor:
    return (gap - 1 / (2 * beta)) ** 2


def robust_loss(margin: Tensor, flipped: float) -> Tensor:
    """The robust DPO loss: an unbiased estimate of the sigmoid loss if a fraction `flipped` of the labels is wrong."""
    return ((1 - flipped) * sigmoid_loss(margin) - flipped * sigmoid_loss(-margin)) / (1 - 2 * flipped)


def exo_loss(margin: Tensor, label_smoothing: float) -> Tensor:
    """The KL divergence of the model's preference from the smoothed label."""
    right = torch.sigmoid(margin) * (F.logsigmoid(margin) - math.log1p(-label_smoothing))
    return right + torch.sigmoid(-margin) * (F.logsigmoid(-margin) - math.log(label_smoothing))


def discopop_loss(margin: Tensor, tau: float) -> Tensor:
    """The sigmoid loss for a negative margin and exp(-margin) for a positive one, blended over a width of `tau`."""
    return torch.sigmoid(-margin / tau) * sigmoid_loss(margin) + torch.exp(F.logsigmoid(margin / tau) - margin)


def apo_zero_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Raises the chosen reply's reward, and lowers the rejected one's."""
    return torch.sigmoid(-chosen) + torch.sigmoid(rejected)


def apo_down_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Lowers both rewards, and the rejected reply's more."""
    return torch.sigmoid(chosen) + torch.sigmoid(rejected - chosen)


def nca_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """The noise-contrastive alignment loss, which uses each reply's reward rather than their difference."""
    return sigmoid_loss(chosen) + (sigmoid_loss(-chosen) + sigmoid_loss(-rejected)) / 2


def sppo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Pulls the two log-ratios to plus and minus 1 / (2 * beta)."""
    return (chosen - 1 / (2 * beta)) ** 2 + (rejected + 1 / (2 * beta)) ** 2


def log_odds(logprob: Tensor) -> Tensor:
    return logprob - torch.log(-torch.expm1(logprob.clamp(max=-1e-7)))


def inpo_loss(policy: Tensor, reference: Tensor, previous: Tensor, eta: float, ratio: float) -> Tensor:
    """The INPO loss. `policy`, `reference` and `previous` are each one model's log p(chosen) - log p(rejected)."""
    anchor = ratio * reference + (1 - ratio) * previous
    return (policy - anchor - 1 / (2 * eta)) ** 2


def top_k_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """The sum of p * log(p / q) over k tokens and one more class for all the rest, for each of n targets.

    The teacher's log-probs are [n, k]. The student's are [n, k + 1], with those of the rest at the end.
    """
    p = torch.cat([teacher.exp(), -torch.expm1(teacher.logsumexp(1, keepdim=True).clamp(max=0))], 1)
    is_counted = (p > 0) & student.isfinite()  # With the whole vocabulary, the teacher's rest is only rounding.
    return (p * (p.log() - student).where(is_counted, 0)).sum(1)


def calibration_error(confidence: Tensor, is_right: Tensor) -> Tensor:
    """How far the confidence in a verdict is from the share of such verdicts that are right, over ten equal bins."""
    bins = (confidence.nan_to_num(0) * 10).long().clamp(0, 9)
    return confidence.new_zeros(10).index_add(0, bins, confidence - is_right).abs().sum() / len(confidence)
