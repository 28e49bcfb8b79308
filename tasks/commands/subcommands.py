"""The commands that Packlight adds or changes. LightningCLI makes a subcommand of each Trainer method."""

import json as jsonlib
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from datamodules import BaseDM
from datamodules.core.url_upload import files_at
from datamodules.core.urls import is_url, redacted
from datamodules.options import SOURCE_OPTIONS
from datamodules.report.inspect_display import print_report, write_page
from datamodules.report.predictions import check_suffix
from datamodules.resume import lightning_internals
from datamodules.resume.run_record import read_checkpoint
from packlight.attribute_patches import replaced
from packlight.errors import PacklightError, check_at_least
from tasks.backbone.sampling import Sampling
from tasks.base import BaseTask, has_scoring_head
from tasks.checkpoints.export import check_destination, export_model
from tasks.checkpoints.export_rounding import warn_of_rounding
from tasks.commands.generate import prompts_of, sampling_step
from tasks.commands.output_paths import anywhere, output_file
from tasks.commands.prepare import prepare
from tasks.commands.result_writers import ShowResults, WriteResults
from tasks.evaluation.example_metrics import Table
from tasks.runs.folder_lock import results_file
from tasks.runs.html_report import final_validation
from tasks.runs.program_name import program


class Commands(Trainer):
    """Lightning's Trainer, with a method for each command that Packlight adds or changes."""

    model_options = ""
    """The options that the command line gave the model, as text."""
    table: Table | None = None
    """Each example's values in the latest `validate` or `test`."""
    is_seeded = True
    """Whether the user has chosen a seed."""

    def validate(  # type: ignore[override]
        self,
        model: Any,
        datamodule: BaseDM,
        ckpt_path: str | None = None,
        output: str | None = None,
        verbose: bool = True,
        weights_only: bool | None = None,
    ) -> Any:
        """Prints the metrics on val_data, or on the rows that are held out of train_data.

        Args:
            ckpt_path: The checkpoint or run's folder to evaluate; without one, the model is used as it is loaded.
            output: Also write each row's results and loss to this JSONL file.
            verbose: Print the table of metrics.
            weights_only: Passed to `torch.load`.
        """
        return self._evaluate("val", model, datamodule, ckpt_path, output, verbose, weights_only)

    def test(  # type: ignore[override]
        self,
        model: Any,
        datamodule: BaseDM,
        ckpt_path: str | None = None,
        output: str | None = None,
        verbose: bool = True,
        weights_only: bool | None = None,
        results: str | None = "auto",
    ) -> Any:
        """Prints the metrics on test_data, and writes them with their intervals to a file.

        Args:
            ckpt_path: The checkpoint or run's folder to evaluate; without one, the model is used as it is loaded.
            output: Also write each row's results and loss to this JSONL file.
            verbose: Print the table of metrics.
            weights_only: Passed to `torch.load`.
            results: The JSON file of the metrics, or null for none; by default test_results.json beside the
                checkpoint or, without one, in the default_root_dir.
        """
        name = None if results == "auto" else results
        with _output_file(name, datamodule, ckpt_path) as given:
            path = results_file(ckpt_path, self.default_root_dir) if results == "auto" else given
            return self._evaluate("test", model, datamodule, ckpt_path, output, verbose, weights_only, path, name)

    def predict(  # type: ignore[override]
        self, model: Any, datamodule: BaseDM, ckpt_path: str | None = None, output: str = "predictions.jsonl"
    ) -> None:
        """Writes one line of results for each row of predict_data.

        Args:
            ckpt_path: The checkpoint to predict with; without one, the model is used as it is loaded.
            output: The file or URL to write: .jsonl, .jsonl.gz, .parquet or, for a submission of ArenaDM, .csv.
        """
        with _output_file(output, datamodule, ckpt_path) as path:
            check_suffix(path, datamodule.submission_row)
            self._predict_into(path, model, datamodule, ckpt_path)
        rank_zero_info(f"Predictions are in {redacted(output)}")

    def generate(
        self,
        model: Any,
        datamodule: BaseDM,
        ckpt_path: str | None = None,
        output: str = "samples.jsonl",
        samples: int = 1,
        temperature: float | None = None,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
    ) -> None:
        """Samples answers to each prompt of predict_data, and writes them as a file that GroupDM takes.

        Args:
            ckpt_path: The checkpoint to sample from; without one, the model is used as it is loaded.
            output: The file or URL to write: .jsonl, .jsonl.gz or .parquet.
            samples: How many answers each prompt gets. A batch has batch_size times this many sequences.
            temperature: 0 gives the greedy answer. By default it is 1 for several samples, and otherwise 0.
            top_p: Sample only from the likeliest tokens that together have this probability.
            max_new_tokens: The most tokens in an answer. One that reaches the limit is marked as unfinished.
        """
        if not isinstance(model, BaseTask) or has_scoring_head(type(model)):
            raise PacklightError(f"generate needs a language model such as DPO or SFT, not a {type(model).__name__}.")
        check_at_least(1, max_new_tokens=max_new_tokens)
        temperature = float(samples > 1) if temperature is None else temperature
        sampling = Sampling(samples, temperature, top_p, datamodule.batch_loaders.options.seed or 0)
        prompts = prompts_of(datamodule)
        if samples > 1 and not temperature:
            rank_zero_warn("At temperature 0 all samples of a prompt are the same. Give --temperature, such as 1.")
        step = sampling_step(model, prompts, max_new_tokens, sampling, self.is_seeded)
        with _output_file(output, datamodule, ckpt_path) as path, replaced(model, "predict_step", step):
            check_suffix(path, None)
            self._predict_into(path, model, prompts, ckpt_path, (sampling, max_new_tokens, self.is_seeded))
        rank_zero_info(f"Samples are in {redacted(output)}")

    def prepare(
        self, model: Any, datamodule: BaseDM, output: str, overwrite: bool = False, ckpt_path: str | None = None
    ) -> None:
        """Prepares all splits on all cores of all ranks, and writes a folder that `fit` takes as --data.prepared.

        Args:
            output: The folder or URL to write.
            overwrite: Replace a prepared folder there even if the new one lacks some of its files or has other options.
            ckpt_path: A checkpoint to take the DataModule and its options from.
        """
        datamodule.serve(model)
        prepare(datamodule, output, overwrite)

    def inspect(
        self,
        model: Any,
        datamodule: BaseDM,
        ckpt_path: str | None = None,
        show: int = 2,
        html: str | None = None,
        json: bool = False,
    ) -> None:
        """Shows what the model would be fed, without loading its weights.

        Args:
            ckpt_path: A checkpoint to take the DataModule and its options from.
            show: How many examples of each split to show, from the first.
            html: Also write the report to this file, as one self-contained page.
            json: Print the report as JSON, and nothing else on standard output.
        """
        with _output_file(html, datamodule, ckpt_path) as page:
            datamodule.serve(model)
            report = datamodule.inspect(show)
            if page:
                write_page(report, page)
        if html:
            rank_zero_info(f"The page is in {redacted(html)}")
        if json:
            print(jsonlib.dumps(report))
        else:
            print_report(report)

    def export(
        self,
        model: Any,
        datamodule: BaseDM,
        ckpt_path: str,
        output: str,
        adapter: bool = False,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    ) -> None:
        """Writes a folder that stock transformers loads, with the tokenizer and template, and checks it.

        Args:
            ckpt_path: The checkpoint to export.
            output: The folder or URL to create.
            adapter: Write only the LoRA adapter, for PEFT to load, and do not merge it into the weights.
            dtype: Round the weights to this type; by default they are float32.
        """
        if not isinstance(model, BaseTask):
            raise PacklightError("Only the built-in models, and subclasses of tasks.BaseTask, can be exported.")
        if is_url(output) and files_at(output):
            raise PacklightError(f"{redacted(output)} is not empty. Export to a new folder, or remove that one first.")
        with anywhere(output, datamodule.base_options.cache_dir) as local:
            path = check_destination(local)
            model.trainer, self.datamodule = self, datamodule
            _restore(model, ckpt_path)
            model.last_validation = model.last_validation or final_validation(ckpt_path)
            kept = export_model(model, datamodule, path, adapter, dtype, is_last_use=True)
        rank_zero_info(f"The {'adapter' if adapter else 'model'} is in {redacted(output)}")
        paths = shlex.quote(ckpt_path), shlex.quote(f"{redacted(output).rstrip('/')}-bf16")
        warn_of_rounding(kept, f"{program()} export --ckpt_path {paths[0]} --output {paths[1]} --dtype bfloat16")

    def _predict_into(self, path: Path, model: Any, data: BaseDM, ckpt_path: str | None, settings: Any = None) -> None:
        settings = settings if isinstance(model, BaseTask) else self.model_options
        with self._adding(WriteResults(path, data, "predict", settings)):
            super().predict(model, datamodule=data, ckpt_path=ckpt_path, return_predictions=False)

    def _evaluate(
        self,
        split: str,
        model: Any,
        data: BaseDM,
        ckpt_path: str | None,
        output: str | None,
        verbose: bool,
        weights_only: bool | None,
        results_path: Path | None = None,
        results_name: str | None = None,
    ) -> Any:
        is_ours, run = isinstance(model, BaseTask), super().validate if split == "val" else super().test
        name = str(ckpt_path or model.hparams.get("model_name") or data.base_options.model_name)
        shown = ShowResults(verbose, results_path, results_name, name)
        with _output_file(output, data, ckpt_path) as path:
            if path:
                check_suffix(path, None)
                if not is_ours:
                    raise PacklightError("--output needs a built-in model, or a subclass of tasks.BaseTask.")
            with self._adding(shown), self._adding(WriteResults(path, data, split)) if path else nullcontext():
                results = run(model, None, ckpt_path, verbose and not is_ours, data, weights_only)
        self.table = shown.table
        if output:
            rank_zero_info(f"Each row's results are in {redacted(output)}")
        return results

    @contextmanager
    def _adding(self, callback: Callback) -> Iterator[None]:
        self.callbacks.append(callback)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            self.callbacks.remove(callback)  # type: ignore[attr-defined]


def _restore(model: BaseTask, ckpt_path: str) -> None:
    """Sets a model up with a checkpoint's weights. They stay in the mapped file, so memory holds no second copy."""
    checkpoint = read_checkpoint(ckpt_path)
    with lightning_internals.restoring(checkpoint):
        model.setup("predict")
    model.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    for name, weight in model.named_parameters():
        if name in state and (state[name].shape, state[name].dtype) == (weight.shape, weight.dtype):
            weight.data = state[name].to(weight.device)
    model.load_state_dict(state, strict=model.strict_loading)


def _output_file(name: str | None, data: BaseDM, ckpt_path: str | None) -> AbstractContextManager[Any]:
    inputs = [ckpt_path, *(data.hparams[option] for option in SOURCE_OPTIONS)]
    return output_file(name or None, inputs, data.base_options.cache_dir)
