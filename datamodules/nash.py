"""The DataModule for INPO: preference pairs with the log-probs of a reference and of the previous iterate."""

from typing import ClassVar

from datamodules.preference import PreferenceDataset, PreferenceDM


class NashPreferenceDataset(PreferenceDataset):
    fields = (*PreferenceDataset.fields, "ref_chosen_logprob", "ref_rejected_logprob")
    stored: ClassVar[dict[str, str]] = {
        "previous_chosen": "chosen_logprob",
        "previous_rejected": "rejected_logprob",
        "reference_chosen": "ref_chosen_logprob",
        "reference_rejected": "ref_rejected_logprob",
    }


class NashPreferenceDM(PreferenceDM):
    """Preference pairs for iterative Nash policy optimization."""

    dataset_class = NashPreferenceDataset
    models = ("INPO",)
