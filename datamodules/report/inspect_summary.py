"""Computes what `inspect` reports, as plain data. The terminal, the HTML page and `--json` all show this data."""

from array import array
from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from datamodules.batching.loaders import Loaders
from datamodules.batching.source_mixing import mix_entries
from datamodules.core.example import Tokens
from datamodules.core.image_files import keys_in_ids
from datamodules.preparing.data_checks import weighting
from datamodules.store.split import Split
from datamodules.store.task_dataset import TaskDataset
from packlight import layouts

_PLACES_LISTED = 20
_HISTOGRAM_BINS = 32
_IMBALANCE = 3
_LENGTH_BIAS = 0.6
_ADVICE = {
    "tools_written_as_text": "the template has no place for tools, so they are written into the turns as JSON. "
    "To use a model's own tool format, give a template that has one.",
    "generation_prompt_differs": "the template's generation prompt does not lead up to the reply as it prints it. "
    "The masks are right, but the model will be prompted differently than it was trained. Give the replies their "
    "reasoning, or try --data.chat_template_kwargs '{enable_thinking: false}'.",
    "reasoning_left_out_by_template": "the template does not print the replies' reasoning, so it is not trained. "
    "To train it, give --data.reasoning keep.",
}


def summarize(task: str, loaders: Loaders, show: int) -> dict[str, Any]:
    splits = {split.name: split for split in loaders.splits.for_stage(None)}
    report = {name: _split_report(loaders, split, show) for name, split in splits.items()}
    for name in ("val", "test"):
        if "train" in splits and name in splits and len(seen := loaders.splits.seen_examples(name)):
            report[name]["warnings"].append(
                f"{len(seen)} rows have a prompt that is also in train, which flatters the {name} metrics "
                f"(first: {splits[name].locate(splits[name].sizes['row'][seen[0]])})."
            )
    header = {
        "task": task,
        "model_name": loaders.options.model_name,
        "max_length": loaders.splits.tokenization.encoder.max_length,
    }
    return {**header, "splits": report}


def _split_report(loaders: Loaders, split: Split, show: int) -> dict[str, Any]:
    dataset = loaders.splits.dataset(split.name)
    dropped, noted = split.row_report.rows_by_outcome()
    truncated = {"truncated": split.row_report.truncated.tolist()} if len(split.row_report.truncated) else {}
    labels: Counter[str] = Counter()
    longer_wins: Counter[bool | None] = Counter()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for index in range(len(split)):
        example = split.example(index)
        labels.update(dataset.labels(example))
        outcomes = dataset.longer_wins(example)
        longer_wins.update(outcomes if isinstance(outcomes, list) else [outcomes])
        for heading, names in dataset.inspect_counts(example).items():
            counts[heading].update(names)
    decided = longer_wins[True] + longer_wins[False]
    report = {
        "rows": len(split.rows),
        "examples": len(split),
        "truncated": len(split.row_report.truncated),
        "dropped": {reason: len(rows) for reason, rows in dropped.items()},
        "sources": _sources(loaders, split),
        "unread_columns": loaders.splits.unread_columns(split),
        "weighting": weighting(split),
        "noted": {note: len(rows) for note, rows in noted.items()},
        "places": {
            reason: [
                ", ".join(filter(None, [split.locate(r), split.row_report.remark(r).message]))
                for r in rows[:_PLACES_LISTED]
            ]
            for reason, rows in {**truncated, **dropped, **noted}.items()
        },
        "lengths": _lengths(split.sizes["uncut"], loaders.splits.tokenization.encoder.max_length),
        "computed_tokens": _computed_tokens(loaders, split),
        "labels": dict(sorted(labels.items())),
        "counts": {
            heading: dict(sorted(counter.items(), key=_numbers_in_order))
            for heading, counter in counts.items()
            if counter
        },
        "longer_wins": longer_wins[True] / decided if decided else None,
        "shown": [
            {
                "row": int(split.row_numbers[i]),
                "sequences": [_shown(loaders, split, t) for t in split.example(i).sequences],
            }
            for i in range(min(show, len(split)))
        ],
    }
    warnings = [*_warnings(split, report), contradictions(split, dataset)]
    return {**report, "warnings": list(filter(None, warnings))}


def _sources(loaders: Loaders, split: Split) -> list[dict[str, Any]]:
    """The counts for each source of the split, with its share of an epoch's targets."""
    entries = mix_entries(loaders.selection(split.name))
    specs = np.array([source.spec for source in split.sources])[split.row_sources[split.rows]]
    total = sum(entry.targets * entry.repeats for entry in entries) or 1
    return [
        {
            "name": entry.name,
            "rows": int(np.sum(specs == entry.sources[0].spec)),
            "examples": len(entry.examples),
            "tokens": int(split.sizes["packed"][entry.examples].sum()),
            "targets": entry.targets,
            "repeats": entry.repeats,
            "token_share": entry.targets * entry.repeats / total,
        }
        for entry in entries
    ]


def _numbers_in_order(item: tuple[str, int]) -> tuple[int, str]:
    return len(item[0]) * item[0].isdigit(), item[0]


def _lengths(lengths: Any, max_length: int) -> dict[str, Any]:
    """Statistics on the length of each example's longest sequence, before truncation."""
    if not len(lengths):
        return {"percentiles": {}, "limits": [], "histogram": []}
    longest = int(lengths.max())
    limits = {max_length, *[1 << power for power in range(6, 24) if 1 << (power - 1) < longest][-5:]}
    width = -(-(longest + 1) // _HISTOGRAM_BINS)
    return {
        "percentiles": {str(p): int(np.percentile(lengths, p, method="higher")) for p in (0, 50, 90, 99, 100)},
        "limits": [
            {
                "max_length": limit,
                "examples_cut": int(np.sum(lengths > limit)),
                "share_of_tokens_lost": float(np.maximum(lengths - limit, 0).sum() / lengths.sum()),
            }
            for limit in sorted(limits)
        ],
        "histogram": [
            [bin_ * width, (bin_ + 1) * width, int(n)] for bin_, n in enumerate(np.bincount(lengths // width))
        ],
    }


def _computed_tokens(loaders: Loaders, split: Split) -> dict[str, int]:
    """The token slots of the first epoch on one device, in each layout."""
    counts, selection = dict.fromkeys(layouts.LAYOUTS, 0), loaders.selection(split.name)
    for name in counts if len(split) else ():
        layout = loaders.layout(split.name, packing=name)
        plan = loaders.plan(selection, layout, micro_batches=1, training=split.name == "train")
        pool, epoch, multiple = plan.pool, plan.epoch(0), loaders.multiple(layout)
        for step in tqdm(range(plan.steps), f"Counting {name} ({split.name})", delay=1, leave=False):
            (examples,) = plan.deal(epoch, step)
            if layout == "shared":
                sequences = [tokens.ids for index in examples for tokens in split.example(index).sequences]
                counts[name] += layouts.arrange(sequences, layout, multiple=multiple).shape[1]
            elif pool.sequences is None:
                counts[name] += layouts.round_up(int(pool.costs[examples].sum()), multiple)
            else:
                counts[name] += int(pool.sequences[examples].sum() * pool.costs[examples].max())
    return counts


def _shown(loaders: Loaders, split: Split, tokens: Tokens) -> dict[str, Any]:
    """A sequence for display: its ids, and its text in runs of [supervised, text]."""
    images = [split.images.location(key) for key in keys_in_ids(tokens.ids)]
    ids, flags = (
        loaders.splits.tokenization.codec.with_placeholders(tokens.ids).tolist(),
        tokens.supervised.astype(int).tolist(),
    )
    runs, end, before = [], 0, ""
    for flag, run in groupby(flags):
        end += len(list(run))
        # Each run is decoded from the sequence's start, because a token's text depends on what precedes it.
        text = loaders.splits.tokenization.codec.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        if end < len(ids):  # A character that is split over tokens goes with the last of them.
            text = text.rstrip("\ufffd")
        runs.append([flag, text[len(before) :]])
        before = text
    return {"input_ids": ids, "supervised": flags, "text": runs} | ({"images": images} if images else {})


def _warnings(split: Split, report: dict[str, Any]) -> list[str]:
    warnings = [f"In {count} rows, {_ADVICE[note]}" for note, count in report["noted"].items() if note in _ADVICE]
    warnings += split.row_report.advice()
    _, firsts = np.unique(split.sizes["digest"], return_index=True)
    if len(repeats := np.setdiff1d(np.arange(len(split)), firsts)):
        first = split.locate(split.sizes["row"][repeats[0]])
        warnings.append(f"{len(repeats)} examples are duplicates of earlier ones (first: {first}).")
    labels = report["labels"]
    if labels and (len(labels) == 1 or max(labels.values()) > _IMBALANCE * min(labels.values())):
        shares = ", ".join(f"{label} {count / sum(labels.values()):.0%}" for label, count in labels.items())
        warnings.append(f"Label imbalance: {shares}.")
    wins = report["longer_wins"]
    if wins is not None and max(wins, 1 - wins) >= _LENGTH_BIAS:
        warnings.append(
            f"Length bias: the longer reply wins {wins:.0%} of the time, so length alone predicts the label."
        )
    return warnings


def contradictions(split: Split, dataset: TaskDataset) -> str:
    """A warning that counts the rows whose label contradicts an earlier row's on the same text, or "" if none do."""
    found = array("Q")
    for index in range(len(split)) if split.name != "predict" else ():
        for subject, verdict in dataset.inspect_verdicts(split.example(index)):
            hashes = xxhash.xxh3_64_intdigest(subject), xxhash.xxh3_64_intdigest(str(verdict).encode())
            found.extend((*hashes, int(split.sizes["row"][index])))
    subjects, verdicts, rows = np.array(found, np.uint64).reshape(-1, 3).T
    _, firsts, kinds = np.unique(subjects, return_index=True, return_inverse=True)
    if not len(later := np.flatnonzero(verdicts != verdicts[firsts[kinds]])):
        return ""
    first, second = (split.locate(int(rows[at])) for at in (firsts[kinds[later[0]]], later[0]))
    return (
        f"{len(np.unique(rows[later]))} rows contradict another label on the same text (first: {second} against "
        f"{first})."
    )
