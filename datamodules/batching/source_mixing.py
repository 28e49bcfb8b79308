"""Says how often an epoch holds each source's examples, by its `weight` or its `token_share`."""

from typing import NamedTuple

import numpy as np

from datamodules.batching.bin_packing import Ints
from datamodules.batching.model_needs import Selection
from datamodules.sources.source import Source
from packlight.errors import PacklightError


class MixEntry(NamedTuple):
    """One entry of `train_data`, and how often an epoch repeats it. The files of a glob or a folder are one entry."""

    sources: list[Source]
    examples: Ints
    targets: int
    repeats: float

    @property
    def name(self) -> str:
        more = len(self.sources) - 1
        return self.sources[0].name + f" and {more} more file{'s' * (more > 1)}" * bool(more)


def mix_entries(selection: Selection) -> list[MixEntry]:
    """The entries of a split's sources, each with its number of repeats in an epoch.

    With `token_share`, an epoch has as many targets as the data. Entries with no share divide the rest by weight.
    """
    split, by_entry = selection.split, dict[int, list[Source]]()
    for source in split.sources:
        by_entry.setdefault(source.spec, []).append(source)
    origins = np.array([source.spec for source in split.sources])[split.row_sources[selection.sizes["row"]]]
    entries = []
    for spec, sources in by_entry.items():
        examples = np.flatnonzero(origins == spec)
        targets = int(selection.sizes["targets"][examples].sum())
        entries.append(MixEntry(sources, examples, targets, sources[0].repeats if split.name == "train" else 1))
    shares = [entry.sources[0].token_share for entry in entries]
    if not any(shares) or split.name != "train":
        return entries
    others = sum(entry.targets * entry.repeats for entry, share in zip(entries, shares, strict=True) if not share)
    for entry, share in zip(entries, shares, strict=True):
        if not (entry.targets if share else others):
            raise PacklightError(
                f"{entry.name} has no targets left to train on, so the values of token_share cannot hold. Remove it."
            )
    rest = 1 - sum(filter(None, shares))
    wanted = [
        share or rest * entry.targets * entry.repeats / others for entry, share in zip(entries, shares, strict=True)
    ]
    total = sum(entry.targets for entry in entries) / sum(wanted)
    return [
        entry._replace(repeats=share * total / max(1, entry.targets))
        for entry, share in zip(entries, wanted, strict=True)
    ]
