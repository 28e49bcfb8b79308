"""Brings what earlier releases stored up to the present format. A migration changes data, and never behaviour.

Where a default has changed, a migration writes the old value as an ordinary option, so the run keeps its curve. Where
no option gives the old behaviour, it sets one of the record's `Conventions`.
"""

import copy
import re
from typing import Any

import yaml

from datamodules.core.legacy_behaviour import Conventions
from datamodules.options import DATA_OPTIONS
from packlight.errors import PacklightError
from packlight.layouts import FLAT_LAYOUTS

FORMAT_VERSION = 4
KEY = "packlight"
"""The key under which a checkpoint, or an export's config, has the record of its run."""
_OLD_TEXT = {"reasoning": "template", "overlong": "truncate"}
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {
        **{"stored_logprobs": "use", "holdout_by": "prompt", "overlap": "allow", "row_weights": False},
        **{"most_dropped": 1.0, **_OLD_TEXT},
    },
    "model": {"balancing_weight": 0.0, "train_stop_token": False},
}
"""The defaults of earlier releases. Even in Python, a checkpoint keeps its values of these unless others are given."""
REMOVED_OPTIONS = ("add_stop_token", "length_cap", "judged", "recorded_outputs", "ambiguous")
"""The data options that only format 3 had."""
_BEFORE_FORMAT_3 = {"add_stop_token": False, "judged": "last_turn"}
OF_DATA = ("conventions", "held_out", "has_released_holdout", "trained_on", "trained_conversations", "old_defaults")
"""The fields of a record that a DataModule's state has too, as a user's own module may write no record."""
UNKNOWN = "unknown"
"""The key of weights that an export did not record."""
EARLY_PACKS = ", as 0.2.0 packed it"
"""A suffix for a run's flat layout if its packs may have been planned as padded ones, which format 2 did not record."""

SAVED_CONFIG = "# lightning.pytorch=="
"""The start of a config that a run has written, and that therefore lists every option."""
_COMMIT_DIGITS = 40
"""Format 1 identified a hub model by its commit, and a folder by a shorter digest."""
_GLOBAL_BATCH = re.compile(r"(\d+) (?:examples|batches of (\d+) tokens)")
_ORDER = re.compile(r"([a-z ]+?)(?: \((\w+), in multiples of (\d+)\)(, with shared tokens counted once)?)?")

Saved = dict[str, Any]


def migrated(checkpoint: dict[str, Any]) -> tuple[Saved, dict[str, Saved]]:
    """Copies of a checkpoint's record, and of each DataModule's state by its class, in the present format."""
    ours = {name: part for name, part in checkpoint.items() if isinstance(part, dict) and "format_version" in part}
    states = copy.deepcopy({name: part for name, part in ours.items() if "identity" in part})
    saved = copy.deepcopy(ours.get(KEY, {}))
    version = max((part["format_version"] for part in (saved, *states.values()) if part), default=FORMAT_VERSION)
    _check_format(version)
    if version < 2:
        _to_format_2(saved, states, checkpoint)
    if version < 3:
        _to_format_3(saved, states)
    if version < 4:
        options = saved["data"]["init_args"] if "data" in saved else checkpoint.get("datamodule_hyper_parameters", {})
        before = _BEFORE_FORMAT_3 | {"length_cap": 2048, "recorded_outputs": False} if version < 3 else {}
        _to_format_4(saved, options | before)
        if version < 3 and "data" not in saved:
            saved["old_defaults"] = OLD_DEFAULTS["data"]
    return {name: state[name] for state in states.values() for name in OF_DATA if name in state} | saved, states


def migrated_export(saved: Saved) -> Saved:
    """An export's record in the present format. Before format 3, it had two class paths, and its options as flags."""
    if "format_version" in saved:
        _check_format(saved["format_version"])
        if saved["format_version"] < 4:
            conventions = conventions_of(saved["data"]["init_args"] | {"recorded_outputs": True})
            return saved | {"conventions": conventions, "has_released_holdout": True}
        return saved
    parts = {
        part: {"class_path": path, "init_args": {}}
        for part, path in zip(("model", "data"), saved["classes"], strict=True)
    }
    for flag, value in saved["flags"].items():
        part, _, name = flag.partition(".")
        parts[part]["init_args"][name] = value
    parts["data"]["init_args"] |= _OLD_TEXT
    found: Saved = {"conventions": conventions_of(_BEFORE_FORMAT_3), "has_released_holdout": True}
    lacks = "any --data.defaults, such as a system prompt, --data.overlong, or the options of its loss"
    has_no_reference = saved["classes"][0].rpartition(".")[2] in ("SFT", "ProcessRewardModel")
    starts = {} if has_no_reference else dict.fromkeys(("first", "latest"), UNKNOWN)
    return parts | found | {"lacks": lacks, "starts": starts}


def missing_in_config(text: str) -> Saved:
    """The old defaults of the options that the release of a run's `config.yaml` lacked, named as flags are."""
    config = yaml.safe_load(text) if text.startswith(SAVED_CONFIG) else {}
    saved = {part: config[part].get("init_args", {}) for part in OLD_DEFAULTS if isinstance(config.get(part), dict)}
    return {
        f"{part}.{k}": v for part, options in saved.items() for k, v in OLD_DEFAULTS[part].items() if k not in options
    }


def conventions_of(options: Saved) -> Saved:
    """The `Conventions` of what a release before format 4 made with these options."""
    return {
        "adds_stop_token": options.get("add_stop_token", True),
        "takes_processor_template": False,
        "length_cap": options.get("length_cap", Conventions.length_cap),
        "translates_reasoning": False,
        "judges_every_turn": options.get("judged") != "last_turn",
        "reads_recorded_outputs": options.get("recorded_outputs", True),
    }


def _check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise PacklightError(
            f"This checkpoint or export was stored in format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade packlight."
        )


def _to_format_2(saved: Saved, states: dict[str, Saved], checkpoint: dict[str, Any]) -> None:
    if "origin" in saved:  # Format 1 took every fixed model from the files that the run was loaded from.
        saved["starts"], saved["quantized"] = dict.fromkeys(("first", "latest"), saved["origin"]["digest"]), False
        name, digest = saved["model"]["init_args"].get("model_name"), saved["origin"]["model"]
        saved["commits"] = {name: digest} if name and len(digest) == _COMMIT_DIGITS else {}
    for state in states.values():
        # No hook was saved, but Lightning's own counters show whether the epoch was being ended.
        epochs, position = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"], state["position"]
        position["hook"] = "on_train_epoch_end" if epochs["processed"] > epochs["completed"] else ""
        position["plateau_pending"] = position["validation_pending"]
        options = saved.get("data", {}).get("init_args", {})
        if options.get("packing") == "auto" and state["identity"]["order"].startswith("bucketed"):
            options["packing"] = "bucketed"  # `auto` now shares on some models for which it did not.


def _to_format_3(saved: Saved, states: dict[str, Saved]) -> None:
    """Format 2 had the facts about the weights at the top, and a run's identity as sentences."""
    if "origin" in saved:
        saved["weights"] = {
            "origin": saved.pop("origin"),
            "lora": saved.pop("lora"),
            "tokens": saved.pop("tokens", {}),
            "seed": saved.pop("weight_seed", saved["seed"]),
            "is_quantized": saved.pop("quantized"),
        }
        weights = saved["weights"]
        weights["lacks_changes"] = bool(weights["lora"]) and saved["starts"]["first"] != weights["origin"]["digest"]
    if "data" in saved:
        options = saved["data"]["init_args"]
        saved["is_on_sample"] = None if "train_data" not in options else not any(map(options.get, DATA_OPTIONS))
    for part in OLD_DEFAULTS.keys() & saved.keys():
        saved[part]["init_args"] = OLD_DEFAULTS[part] | saved[part]["init_args"]
    saved.pop("conventions", None)
    for state in states.values():
        identity = state["identity"]
        per_step, max_tokens = _GLOBAL_BATCH.fullmatch(identity.pop("global_batch")).groups()  # type: ignore[union-attr]
        order, layout, multiple, shares = _ORDER.fullmatch(identity["order"]).groups()  # type: ignore[union-attr]
        identity.update(order=order, per_step=int(per_step))
        if max_tokens:
            layout = "bucketed" if order == "bucketed" else layout
            if layout in FLAT_LAYOUTS and not shares and "weights" in saved:  # One's own module declares its own needs.
                layout += EARLY_PACKS
            identity.update(
                max_tokens=int(max_tokens), layout=layout, multiple=int(multiple), shares_tokens=bool(shares)
            )
        # The first release misread some rows, weighed each file of a glob, and counted shared tokens in full.
        state["is_verifiable"] = identity.pop("weights", "by file") == "by source"


def _to_format_4(saved: Saved, options: Saved) -> None:
    """Format 3 did not record the rows that it held out, and knew its training rows by their conversations."""
    saved["conventions"] = conventions_of(options) | {"checks_own_data": False}
    saved |= {"trained_conversations": saved.pop("trained_on", b""), "is_before_format_4": True}
    saved["has_released_holdout"] = True
