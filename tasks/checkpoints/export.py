"""Writes a trained model as a folder that stock libraries load, and checks that it scores as the model does."""

import copy
import gc
import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from transformers import AutoTokenizer

from datamodules import BaseDM, check_choice
from datamodules.core.atomic_writes import check_writable, replacing_folder
from datamodules.resume import private_export_records
from datamodules.resume.migrations import KEY
from packlight.errors import PacklightError, first_line, printable
from tasks.checkpoints.export_check import mismatch
from tasks.checkpoints.export_formats import Adapter, MergedModel
from tasks.checkpoints.export_record import export_record
from tasks.checkpoints.export_rounding import rounding_advice
from tasks.checkpoints.model_card import model_card
from tasks.weights.dtypes import STORED, unrounded_weights
from tasks.weights.fingerprint import state_fingerprint
from tasks.weights.loading import FILE_ERRORS, weights_digest
from tasks.weights.model_weights import ModelWeights

DTYPES = ("float32", "bfloat16", "float16")
_NEW_PAD = "<|pad|>"


def export_model(
    module: Any, data: BaseDM, folder: str | os.PathLike[str], adapter: bool, dtype: str | None, is_last_use: bool
) -> float | None:
    """Exports the module's model to `folder`.

    If `is_last_use`, the module frees its weights, so that the process holds one copy at a time. For a whole model in
    float32, returns the share of the training update that loading the export in bf16 would keep.
    """
    weights: ModelWeights = module.model_weights
    model_spec, model_changes = weights.model_spec, weights.model_changes
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)
    if adapter and not model_spec.lora:
        raise PacklightError("This run trained all weights, so it has no adapter. Export it without --adapter.")
    if (model := weights.whole_model(module.backbone)) is None:
        return None
    output = check_destination(folder)
    if adapter and model_changes.has_merged_adapter:
        raise PacklightError(
            f"This run began by merging the adapter {weights.name} into its base, so its own adapter "
            "does not fit that base. Export it without --adapter."
        )
    if adapter and weights.origin.model != weights_digest(model_spec.source):
        raise PacklightError(
            f"The files of {weights.name} are not those that this adapter was trained on. Restore them."
        )
    variant: Adapter | MergedModel
    if adapter:
        variant = Adapter(
            model, model_spec.source, model_changes.tokens, model_changes.new_weights, model_spec.load_base
        )
    else:
        held = STORED.get(module.trainer.precision, torch.float32) if is_last_use else torch.float32
        exact = unrounded_weights(model, model_spec.unrounded) if model_spec.lora else {}
        variant = MergedModel(model, model_spec, model_changes.tokens, held, exact, weights.start_state)
        del exact
    export = _Export(module, data, variant, getattr(torch, dtype) if dtype else None, state_fingerprint(model))
    del model
    if is_last_use:
        del module.backbone
    export.write(output, frees_weights=is_last_use)
    return variant.kept_in_bf16


class _Export:
    """Gathers all that the folder needs from a module, which can then free its weights before `write` is called."""

    def __init__(
        self, module: Any, data: BaseDM, weights: MergedModel | Adapter, dtype: torch.dtype | None, fingerprint: str
    ) -> None:
        text, is_policy = data.tokenization, module.head_size() is None
        self._weights, self._dtype, self._original_tokenizer = weights, dtype, data.tokenizer
        self._images = data.tokenization.images
        self._tokenizer = tokenizer = copy.deepcopy(data.tokenizer)
        self._card = model_card(module, data, weights.source, weights.is_adapter)
        self._fingerprint, self._record = fingerprint, export_record(module, data, fingerprint)
        self._sample = f"A probe: {' '.join(text.trained_tokens)}\n{text.template.stop}"

        settings = {**module.exported_config(data), KEY: self._record.public}
        template, for_tools = (t.original if is_policy else t.source for t in (text.template, text.tool_template))
        if is_policy:
            known = weights.generation_config.eos_token_id
            known = [] if known is None else [known] if isinstance(known, int) else known
            weights.generation_config.eos_token_id = list(dict.fromkeys([*known, *text.stop_ids]))
        elif not text.encoder.is_encoder:
            _set_distinct_pad_token(tokenizer, template, text.stop_ids, may_add=not weights.is_adapter)
            settings["pad_token_id"] = tokenizer.pad_token_id
        for name, value in settings.items():
            setattr(weights.config, name, value)
        if not is_policy and not weights.is_adapter:
            weights.config.label2id = {name: index for index, name in weights.config.id2label.items()}
            weights.config.get_text_config().pad_token_id = getattr(weights.config, "pad_token_id", None)
        has_joined = bool(module.trained_run and module.trained_run.has_joined_strings)
        if not data.uses_chat_template or (not is_policy if text.encoder.verbatim else has_joined):
            tokenizer.chat_template = None  # It would not give the text that the model was trained on.
        elif not text.encoder.verbatim:
            defaults = _template_defaults(data.base_options.chat_template_kwargs or {})
            tokenizer.chat_template = defaults + template
            if text.tool_template is not text.template:
                tokenizer.chat_template = {"default": defaults + template, "tool_use": defaults + for_tools}

    def write(self, output: Path, frees_weights: bool) -> None:
        """Writes the export. The folder gets its name only once it has passed the check.

        Modules refer to each other, so freed weights stay in memory until the garbage collector runs.
        """
        weights, rows = self._weights, max(self._tokenizer.get_vocab().values()) + 1
        if frees_weights:
            gc.collect()
        with replacing_folder(output) as folder:
            weights.save(folder, self._dtype, rows)
            if weights.generation_config is not None:
                weights.generation_config.to_json_file(folder / "generation_config.json")
            self._tokenizer.save_pretrained(folder)
            if self._images:
                self._images.save(folder)
            notes = filter(None, (weights.serving_note, _rounding_note(weights.kept_in_bf16)))
            (folder / "README.md").write_text("\n".join([self._card, *(f"{note}\n" for note in notes)]), "utf-8")
            if frees_weights:
                gc.collect()
            self._check(folder, rows)
        try:
            private_export_records.write(self._fingerprint, self._record.private)
        except PacklightError as error:
            rank_zero_warn(f"The export's training rows and local reference are not remembered. {error}")
        if defaults := self._record.public["data"]["init_args"].get("defaults"):
            rank_zero_info(printable(f"The export's config holds these defaults of the model's input: {defaults}"))
        if weights.serving_note:
            rank_zero_info(weights.serving_note)

    def _check(self, folder: Path, rows: int) -> None:
        weights, is_rounded = self._weights, self._dtype not in (None, torch.float32)
        with torch.random.fork_rng(devices=[]):
            try:
                model = weights.load(folder, rows)
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=weights.source.trust_remote_code)
            except FILE_ERRORS as error:
                raise mismatch(f"it cannot be loaded ({first_line(error)})") from None
            errors = weights.probe.check(model, is_rounded)
        if tokenizer(self._sample)["input_ids"] != self._original_tokenizer(self._sample)["input_ids"]:
            raise mismatch("its tokenizer gives other ids than the one that it was trained with")
        rounding = f", rounded to {str(self._dtype).removeprefix('torch.')}," * is_rounded
        rank_zero_info(
            f"Checked: the export{rounding} gives the trained model's {'log-probs' if errors.ndim == 3 else 'scores'}. "
            f"The largest difference on a short probe is {errors.max():.2g}, and the mean one is {errors.mean():.2g}."
        )


def _rounding_note(kept: float | None) -> str:
    advice = rounding_advice(kept)
    return advice and f"{advice} Load it in float32, or use an export that was made with `--dtype bfloat16`."


def check_destination(name: str | os.PathLike[str]) -> Path:
    output = Path(name).expanduser()
    output = output.resolve() if output.is_symlink() else output
    if output.exists() and (output.samefile(".") or output.is_mount()):
        raise PacklightError(f"{name} cannot be replaced by the export. Name a new folder inside it.")
    check_writable(os.fspath(name))
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise PacklightError(f"{output} is not empty. Export to a new folder, or remove that one first.")
    return output


def _set_distinct_pad_token(tokenizer: Any, template: str, stops: list[int], may_add: bool) -> None:
    """Picks a pad token that no text ends in, because stock classifiers read the last token that is not padding."""
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id in stops:
        unused = [
            token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.special and index not in stops and token.content not in template
        ]
        if unused or may_add:
            tokenizer.add_special_tokens({"pad_token": unused[0] if unused else _NEW_PAD})
        else:
            tokenizer.pad_token = None
    tokenizer.padding_side = "right"


def _template_defaults(variables: dict[str, Any]) -> str:
    """Jinja that makes the run's `chat_template_kwargs` the template's defaults. Jinja can read Python's literals."""
    is_given = {k: k if k == "tools" else f"{k} is defined" for k in variables}  # `tools` is always defined.
    return "".join(f"{{%- set {k} = {k} if {is_given[k]} else {v!r} -%}}" for k, v in variables.items())
