from datamodules import BadRow, BaseDM, DropRow, Example, Row, TaskDataset

MOODS = ("negative", "positive")


class ReviewDataset(TaskDataset):
    fields = ("review", "mood")

    def examples(self, row: Row) -> list[Example]:
        review = row.text("review")
        if not review.strip():
            raise DropRow("empty_review")
        mood = MOODS[0] if self.split == "predict" else row.text("mood").lower()
        if mood not in MOODS:
            raise BadRow("mood", f"found {mood!r}. Use one of {MOODS}.")
        tokens = self.text.document(f"{self.options.heading}\n{review}")
        return [Example([tokens], {"label_probabilities": [mood == name for name in MOODS]}, prompt=review)]


class ReviewDM(BaseDM):
    """Reviews with their mood."""

    dataset_class = ReviewDataset
    models = ("Classifier",)
    classes = MOODS

    def __init__(self, *args, heading: str = "Review:", **kwargs):
        """
        Args:
            heading: The text before each review.
        """
        super().__init__(*args, **kwargs)
