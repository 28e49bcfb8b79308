"""`predict` from Python: a trained model that is loaded once, and scores rows in memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import patch_environment
from safetensors import safe_open
from transformers.integrations import deepspeed

from datamodules import BaseDM, PacklightError, TaskDataset
from datamodules.options import SOURCE_OPTIONS
from datamodules.report.jsonl_and_parquet import Line
from datamodules.report.predictions import lines_of
from datamodules.resume.checkpoint_reading import NO_RUN, StoredInputs
from datamodules.resume.init_args import DEFAULT, arguments_of, parameters_of
from datamodules.resume.option_resolver import part_of, resolve
from datamodules.resume.run_record import read_checkpoint
from datamodules.sources.source import IN_MEMORY
from datamodules.store.row_report import BAD_ROW
from datamodules.text.model_files import ModelFiles
from datamodules.text.text_encoder import SPLIT
from packlight.attribute_patches import replaced
from packlight.layouts import fitting_parts
from packlight.model_lock import running
from packlight.model_view import ModelView
from tasks.base import BaseTask
from tasks.classifier import Classifier
from tasks.commands.class_selection import request_for
from tasks.commands.compared_models import ComparedModel
from tasks.weights.dtypes import AUTOCAST, STORED
from tasks.weights.loading import load_config

Text = str | list[dict[str, Any]]
"""A text, or a list of messages."""
_HEAD_WEIGHT_SUFFIXES = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")
_TOKENS_PER_FORWARD = 8192
_PRECISIONS = {torch.float32: "32-true"} | {dtype: name for name, dtype in STORED.items()}
_DATA_OVERRIDES: dict[str, Any] = {f"data.{name}": None for name in SOURCE_OPTIONS}
_DATA_OVERRIDES |= {"data.predict_data": IN_MEMORY, "data.packing": "auto", "data.pad_to_multiple_of": None}


class Score(NamedTuple):
    value: float | None
    is_cut: bool
    """Whether `max_length` has cut the prompt or the answer."""


class Scorer:
    """A reward model, critic, `Regression`, process reward model or judge, with its run's template and options.

    It loads the model once, writes nothing to disk, and computes a prompt once for all its completions.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        weights: Mapping[str, float] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """
        Args:
            model: A run's folder, a checkpoint, an export, an adapter, or the name of a stock classifier.
            device: Where the model runs; by default the current GPU, if there is one.
            dtype: The type of its weights; by default it runs in the precision that `predict` would take.
            weights: For a model with several outputs, the weight of each in a score; by default their mean.
            trust_remote_code: Run the Python code that the model comes with.
        """
        found = ComparedModel.find(os.fspath(model))
        self._name = found.name
        self._data, self._module, is_on_one_scale = _objects_for(found, trust_remote_code)
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        precision = _precision(dtype, self._device, found)
        self._autocast = AUTOCAST.get(precision)
        with _loading_unsharded():
            checkpoint = read_checkpoint(found.name) if found.is_checkpoint else None
            self._module.load_to_predict(self._data, checkpoint, precision, self._device)
        self._weights = _weights_of(self._module.hparams.get("attributes"), weights, is_on_one_scale)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
        """The score of each completion, as an answer to the prompt with the same index.

        That is a reward model's reward, a critic's rating, the weighted sum of a `Regression`'s attributes, or a
        process reward model's lowest step score. An answer that does not fit the model's length gets None. Of
        other keywords, only `images` or `image` is read, which has an entry for each prompt.
        """
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise PacklightError("A Scorer takes a list of prompts, and a list with one completion for each of them.")
        for index, texts in enumerate(zip(prompts, completions, strict=True)):
            if not all(isinstance(text, str | list) for text in texts):
                raise PacklightError(f"The row with index {index} cannot be read: give each as a text or as messages.")
        answers = [{"prompt": p, "completion": c} for p, c in zip(prompts, completions, strict=True)]
        for name in columns.keys() & {"images", "image"} if self._data.tokenization.images else ():
            answers = [answer | {name: images} for answer, images in zip(answers, columns[name], strict=True)]
        return [score.value for score in self.scores(answers)]

    def predict(self, rows: Any) -> list[Line]:
        """The lines that `packlight predict` writes for these rows: dicts, a `datasets.Dataset` or a DataFrame."""
        with running(self._module):
            return self._lines(self._data.prepared_splits.in_memory(rows), self._data.base_options.bad_rows == "skip")

    @property
    def compares_answers(self) -> bool:
        """Whether the model is a judge, which compares two answers and has no score for one."""
        return isinstance(self._module, Classifier)

    @property
    def tokenizer(self) -> Any:
        """The model's `transformers` tokenizer."""
        return self._data.tokenizer

    def scores(self, answers: list[dict[str, Any]], may_cut: bool = False) -> list[Score]:
        """Scores rows with a `prompt` and a `completion`.

        With `may_cut`, the run's `overlong` alone decides on cuts.
        """
        if self.compares_answers:
            raise PacklightError(f"{self._name} is a judge, which has no score for one answer. Use its predict method.")
        lines = self.lines_apart([self._data.dataset_class.row_of_answer(answer) for answer in answers], may_cut)
        scores = []
        for answer, line in zip(answers, lines, strict=True):
            # The earlier turns of an answer are cut as a prompt is, so any cut may have taken a part of it.
            has_turns = isinstance(answer["completion"], list) and len(answer["completion"]) > 1
            is_whole = may_cut or not (has_turns and "truncated" in line)
            scores.append(Score(self._score(line) if is_whole else None, "truncated" in line))
        return scores

    def lines_apart(self, rows: list[dict[str, Any]], may_cut: bool) -> list[Line]:
        """Like `predict`, for rows with the task's native column names. Each row is scored alone, never in a group."""
        data = self._data
        defaults = {name: parameters_of(type(data))[name].default for name in data.non_scoring_options}
        with running(self._module):
            encoder = data.tokenization.encoder
            with replaced(encoder, "has_default_limits", encoder.has_default_limits or not may_cut):
                dataset = data.prepared_splits.in_memory(rows, apart=defaults)
            lines, row_report = self._lines(dataset, skips_bad_rows=False), dataset.prepared_split.row_report
        return [
            line | {"truncated": True} if SPLIT in row_report.remark(at).notes else line
            for at, line in enumerate(lines)
        ]

    def _lines(self, dataset: TaskDataset, skips_bad_rows: bool) -> list[Line]:
        split, module = dataset.prepared_split, self._module
        for position in () if skips_bad_rows else split.rows:
            if (remark := split.row_report.remark(position)).dropped == BAD_ROW:
                raise PacklightError(f"The row with index {split.numbers[position]} cannot be read: {remark.message}")
        shares = "shared" in self._data.layouts and not ModelView(module.backbone).pools
        layout = "shared" if shares else "bucketed"
        loaders = self._data.batch_loaders.for_needs(replace(module.batch_needs_for(self._data), layout=layout))
        examples, results = list(map(split.example, range(len(split)))), dict[int, Line]()
        sequences = [[tokens.ids for tokens in example.sequences] for example in examples]
        with torch.no_grad(), torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None):
            for part in fitting_parts(sequences, layout, _TOKENS_PER_FORWARD) if examples else ():
                batch = loaders.collate_fn("predict")([examples[at] for at in part])
                results |= {result["index"]: result for result in module.predict_step(batch)}
        return list(lines_of(split, dataset, results.get))

    def _score(self, line: Line) -> float | None:
        if "skipped" in line:
            return None
        if "step_scores" in line:  # The step that was cut off may have been the worst.
            return None if "truncated" in line else min(line["step_scores"])
        if ratings := line.get("predicted_ratings"):
            if self._weights is None:
                raise PacklightError(
                    f"{self._name} has several outputs: {', '.join(ratings)}. Say how they make one score, as in "
                    f"Scorer(..., weights={{{[*ratings][-1]!r}: 1}})."
                )
            return sum(weight * ratings[name] for name, weight in self._weights.items())
        if (score := line.get("reward", line.get("predicted_rating"))) is None:
            raise PacklightError(f"{self._name} predicts no reward or rating for one answer. Use its predict method.")
        return score


def _objects_for(found: ComparedModel, trust_remote_code: bool) -> tuple[BaseDM, BaseTask, bool]:
    """The objects that `predict` would build, and whether the model's outputs are ratings, which have a mean."""
    given, is_on_one_scale = _DATA_OVERRIDES | {"data.trust_remote_code": trust_remote_code}, True
    if not found.is_checkpoint:
        given["data.model_name"] = found.name
    files_of = partial(ModelFiles, trust_remote_code=trust_remote_code)
    if not found.record.data:  # A stock classifier's outputs are read as a reward, or else as ratings.
        source = files_of(found.name)
        config = load_config(source.base)
        names = _output_names(source, config)
        given |= {"data": "PreferenceDM", "model": "RewardModel"}
        if len(names) > 1:
            given |= {"data": "RatingDM", "model": "Regression", "data.attributes": names}
            is_on_one_scale = config.problem_type == "regression"
    stored = StoredInputs(found.record if found.is_checkpoint else NO_RUN).with_inputs_of(given, files_of)
    request = request_for("predict", given, stored)
    assert request is not None
    if not issubclass(request.model, BaseTask) or request.model.batch_needs.predicts_tokens:
        raise PacklightError(
            f"{found.name} holds a {request.model.__name__}, which gives no scores. A Scorer takes a model with a "
            "head, such as a RewardModel, or a ProcessRewardModel."
        )
    settings, objects = resolve(request, stored), []
    for part, cls in (("data", request.data), ("model", request.model)):
        taken = {k: v for k, v in part_of(settings, part).items() if v.source != DEFAULT and k in parameters_of(cls)}
        objects.append(cls(**{name: setting.value for name, setting in taken.items()}))
        arguments_of(objects[-1]).sources |= {name: setting.source for name, setting in taken.items()}
    return objects[0], objects[1], is_on_one_scale


def _output_names(source: ModelFiles, config: Any) -> list[str]:
    """The output names of a model that Packlight has not trained.

    An adapter's head may differ in size from its base's.
    """
    if source.adapter_config and (file := source.file("adapter_model.safetensors")):
        with safe_open(file, "pt") as weights:
            heads = [name for name in weights.keys() if name.endswith(_HEAD_WEIGHT_SUFFIXES)]  # noqa: SIM118
            if heads and (size := weights.get_slice(heads[-1]).get_shape()[0]) != config.num_labels:
                return [f"LABEL_{number}" for number in range(size)]
    elif config.architectures and not any("Classif" in name or "Reward" in name for name in config.architectures):
        raise PacklightError(
            f"{source.name} holds a {config.architectures[0]}, which gives no scores. Train a head on it first, as in: "
            "fit --data PreferenceDM --model RewardModel"
        )
    return list(config.id2label.values())


def _precision(dtype: str | torch.dtype | None, device: torch.device, found: ComparedModel) -> str:
    """The name of the Lightning precision for `dtype` or, if that is None, the one that `predict` would use."""
    if dtype is None:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        stored = found.record.trainer.get("precision") if found.is_checkpoint else None
        return stored or ("bf16-mixed" if has_bf16 else "32-true")
    if (precision := _PRECISIONS.get(getattr(torch, dtype, None) if isinstance(dtype, str) else dtype)) is None:  # type: ignore[arg-type]
        raise PacklightError(f"dtype is {dtype!r}; choose one of: float32, bfloat16, float16, float64.")
    return precision


def _weights_of(
    attributes: list[str] | None, given: Mapping[str, float] | None, is_on_one_scale: bool
) -> Mapping[str, float] | None:
    if given is None:
        return {name: 1 / len(attributes) for name in attributes} if attributes and is_on_one_scale else None
    if not given or not given.keys() <= set(attributes or ()):
        known = ", ".join(attributes or ["it has only one output"])
        raise PacklightError(f"weights has {list(given)}, and must name some of the model's attributes: {known}.")
    return dict(given)


@contextmanager
def _loading_unsharded() -> Iterator[None]:
    """Turns off ZeRO-3 and FSDP loading, with which transformers would load only a shard, or nothing, on each rank."""
    with replaced(deepspeed, "_hf_deepspeed_config_weak_ref", None), patch_environment(accelerate_use_fsdp="false"):
        yield
