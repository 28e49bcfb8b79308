"""A sequence classifier, such as an arena judge."""

from typing import Any

from torch import Tensor

from datamodules import BaseDM, Batch, Needs, PacklightError
from tasks.base import BaseTask
from tasks.losses import calibration_error
from tasks.metrics import Outcome


class Classifier(BaseTask):
    """Gives each example a probability for each of the DataModule's `classes`."""

    batch_needs = Needs(keys=("label_probabilities",))
    sums_over_examples = True
    answer_metric = "log_loss"

    def __init__(self, *args: Any, classes: list[str] | None = None, **kwargs: Any) -> None:
        """
        Args:
            classes: The names of the classes; by default the DataModule's.
        """
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        if self.hparams.classes is None:
            self.hparams.classes = list(getattr(self.attached_data(), "classes", ()))
        if len(self.hparams.classes) < 2:
            raise PacklightError("Classifier needs two or more class names: set `classes` on the DataModule.")
        return len(self.hparams.classes)

    def outcome(self, batch: Batch) -> Outcome:
        logprobs = class_logprobs(batch, scores := self.scores(batch))
        labels = batch["label_probabilities"].view(logprobs.shape)
        loss = -(labels * logprobs).sum(1)
        is_right = logprobs.argmax(1) == labels.argmax(1)
        if self.training:
            return Outcome(loss, {"log_loss": loss, "accuracy": is_right}, unit="example")
        calibration = {"calibration_error": (calibration_error, logprobs.amax(1).exp(), is_right)}
        return Outcome(
            loss,
            {"log_loss": loss, "accuracy": is_right},
            calibration,
            judge_checks(batch, scores, is_right),
            unit="example",
        )

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return {"probabilities": class_logprobs(batch, self.scores(batch)).exp()}

    def exported_config(self, data: BaseDM) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self.hparams.classes))}


def judge_checks(batch: Batch, scores: Tensor, is_right: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns a judge's bias metrics: accuracy when the loser has more words, and agreement when A and B swap."""
    checks = {}
    if "response_words" in batch:
        winner, (a, b) = batch["label_probabilities"].argmax(1), batch["response_words"].unbind(1)
        is_longer_worse = ((winner == 0) & (a < b)) | ((winner == 1) & (a > b))
        checks["accuracy_longer_worse"] = is_right & is_longer_worse, is_longer_worse
    if "class_order" in batch and len(scores) == 2 * len(is_right):
        given, swapped = scores.gather(1, batch["class_order"]).argmax(1).chunk(2)
        checks["swap_agreement"] = given == swapped, given >= 0
    return checks


def class_logprobs(batch: Batch, scores: Tensor) -> Tensor:
    """Turns the sequences' scores into log-probs, [examples, classes], averaging each example's probabilities."""
    logprobs = scores.log_softmax(1)
    if "class_order" in batch:
        logprobs = logprobs.gather(1, batch["class_order"])
    examples = batch["sequence_example"]
    zeros = logprobs.new_zeros(len(batch["row"]), logprobs.shape[1])
    # This is a logsumexp over each example's sequences. Taking out the largest term keeps the sum from underflowing.
    largest = zeros.scatter_reduce(
        0, examples[:, None].expand_as(logprobs), logprobs.detach(), "amax", include_self=False
    )
    sums = zeros.index_add(0, examples, (logprobs - largest[examples]).exp())
    return (largest + sums.log()).log_softmax(1)
