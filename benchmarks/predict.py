"""The peak memory of `predict` as its file grows, beside that of preparing the same file."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoModelForSequenceClassification

from benchmarks import common
from benchmarks.data import numbered
from datamodules import PreferenceDM
from tasks.cli import main as command


def _prepare(model: str, file: str, cache: str) -> int:
    PreferenceDM(model, predict_data=file, cache_dir=cache).dataset("predict")
    return common.peak_memory()


def _predict(model: str, file: str, cache: str) -> int:
    flags = [f"--data.model_name={model}", f"--data.predict_data={file}", f"--data.cache_dir={cache}"]
    flags += ["--data.batch_size=32", "--trainer.enable_progress_bar=false", f"--output={cache}/out.jsonl"]
    command(["predict", "--data=PreferenceDM", "--model=RewardModel", *flags])
    return common.peak_memory()


def _measure(options: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = common.save_random(scratch / "model", common.fitted_tokenizer(common.SMOL, [options.file]), **shape)  # type: ignore[arg-type]
    # An untrained head may not predict, so the model is given one in its files.
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(model)
    rows = common.usable_rows(options.file, "dpo", model, None)
    for size in options.sizes:
        file = common.write_rows(scratch / "rows.jsonl", numbered(rows, size))
        peaks = [common.in_new_process(run, model, file, str(scratch / "cache")) for run in (_prepare, _predict)]
        yield [f"{size:,}", *(f"{peak >> 20:,}" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="pairs, which are repeated with a number in every turn")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        common.print_table(["rows", "preparation, peak MiB", "predict, peak MiB"], _measure(options, Path(scratch)))


if __name__ == "__main__":
    main()
