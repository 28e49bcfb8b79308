"""Says how often an epoch holds each source's examples, by its `weight` or its `token_share`."""

from typing import NamedTuple

import numpy as np

from datamodules.batching.bin_packing import Ints
from datamodules.batching.model_needs import Selection
from datamodules.sources.source import Source
from packlight.errors import PacklightError


class MixEntry(NamedTuple):
    """One entry of `train_data`. A glob or a folder is one."""

    sources: list[Source]
    examples: Ints
    targets: int
    repeats: float

    @property
    def name(self) -> str:
        more = len(self.sources) - 1
        return self.sources[0].name + f" and {more} more file{'s' * (more > 1)}" * bool(more)


def mix_entries(selection: Selection) -> list[MixEntry]:
    """With shares, an epoch has as many targets as the data. Entries with none divide the rest by weight."""
    split, by_entry = selection.split, dict[int, list[Source]]()
    for source in split.sources:
        by_entry.setdefault(source.spec, []).append(source)
    origins = np.array([source.spec for source in split.sources])[split.row_sources[selection.sizes["row"]]]
    found = []
    for spec, sources in by_entry.items():
        examples = np.flatnonzero(origins == spec)
        targets = int(selection.sizes["targets"][examples].sum())
        found.append(MixEntry(sources, examples, targets, sources[0].repeats if split.name == "train" else 1))
    shares = [ingredient.sources[0].token_share for ingredient in found]
    if not any(shares) or split.name != "train":
        return found
    others = sum(own.targets * own.repeats for own, share in zip(found, shares, strict=True) if not share)
    for own, share in zip(found, shares, strict=True):
        if not (own.targets if share else others):
            raise PacklightError(
                f"{own.name} has no targets left to train on, so the values of token_share cannot hold. Remove it."
            )
    rest = 1 - sum(filter(None, shares))
    wanted = [share or rest * own.targets * own.repeats / others for own, share in zip(found, shares, strict=True)]
    total = sum(own.targets for own in found) / sum(wanted)
    return [own._replace(repeats=share * total / max(1, own.targets)) for own, share in zip(found, wanted, strict=True)]
