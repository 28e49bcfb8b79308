"""A sequence classifier, such as an arena judge."""

from typing import Any

from torch import Tensor

from datamodules.batching.collator import Batch
from datamodules.errors import PacklightError
from tasks.base import BaseTask
from tasks.metrics import Outcome
from tasks.pairing import Needs


class Classifier(BaseTask):
    """Gives each example a probability for each of the DataModule's `classes`."""

    _needs = Needs(labels=("label_probabilities",))

    def __init__(self, *args: Any, classes: list[str] | None = None, **kwargs: Any) -> None:
        """
        Args:
            classes: The names of the classes; by default the DataModule's.
        """
        super().__init__(*args, **kwargs)

    def head_size(self) -> int:
        if self._options.classes is None:
            self._options.classes = list(getattr(self._data, "classes", ()))
        if len(self._options.classes) < 2:
            raise PacklightError("Classifier needs two or more class names: set `classes` on the DataModule.")
        return len(self._options.classes)

    def outcome(self, batch: Batch) -> Outcome:
        logprobs = self._class_logprobs(batch)
        labels = batch["label_probabilities"].view(logprobs.shape)
        loss = -(labels * logprobs).sum(1)
        return Outcome(loss, {"log_loss": loss, "accuracy": logprobs.argmax(1) == labels.argmax(1)})

    def predictions(self, batch: Batch) -> dict[str, Any]:
        return {"probabilities": self._class_logprobs(batch).exp()}

    def _export_config(self) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self._options.classes))}

    def _class_logprobs(self, batch: Batch) -> Tensor:
        """[examples, classes]. An example with several sequences gets the mean of their probabilities."""
        logprobs = self.scores(batch).log_softmax(1)
        if "class_order" in batch:
            logprobs = logprobs.gather(1, batch["class_order"])
        return logprobs.view(-1, len(batch["row"]), logprobs.shape[1]).logsumexp(0).log_softmax(1)
