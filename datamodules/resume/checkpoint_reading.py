"""Finds and reads what was stored before a command: a checkpoint, an export, a prepared folder, a run's config."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from datamodules.preparing.prepared_folder import Manifest, PreparedFolder
from datamodules.resume.run_record import RunRecord, read_checkpoint
from datamodules.text.model_files import ADAPTER_CONFIG, ModelFiles
from packlight.errors import PacklightError

LAST, LAST_FILE = "last", "last.ckpt"
"""The word that `ckpt_path` takes for the latest checkpoint of the run's own folder, and that checkpoint's name."""
NO_RUN = RunRecord()


@dataclass(frozen=True)
class Comparison:
    """The two models of `compare`, which must read the same rows in the same way."""

    checkpoints: list[RunRecord]
    """The records of the models that are checkpoints, the second model's first."""
    records: list[RunRecord]
    lead: RunRecord
    """The record of the model whose task and loss the comparison uses."""
    is_base_of_lead: bool
    """Whether the model that is to be evaluated is the one from which the lead's run started."""


@dataclass(frozen=True)
class StoredInputs:
    """All that a command can take options from. A record is empty if there is no such input."""

    checkpoint: RunRecord = NO_RUN
    folder: str | None = None
    """The folder of the checkpoint's run, which a resumed command goes on writing to."""
    trained: RunRecord = NO_RUN
    """The run that a module's weights come from, if they are already in memory."""
    init_from: RunRecord = NO_RUN
    export: RunRecord = NO_RUN
    """The record in the files of the model that is loaded."""
    earlier_exports: tuple[RunRecord, ...] = ()
    """The exports from which runs of earlier releases started. Those runs did not take over their training rows."""
    model_name: str | None = None
    is_adapter: bool = False
    prepared: Manifest | None = None
    old_defaults: dict[str, Any] = field(default_factory=dict)
    """An earlier release's values of options whose defaults have changed, as its `config.yaml` or its run had them."""
    comparison: Comparison | None = None

    def with_inputs_of(
        self,
        given: Mapping[str, Any],
        files_of: Callable[[str], ModelFiles] | None,
        default_model: str | None = None,
    ) -> "StoredInputs":
        """Reads the inputs that the given options name. Without `files_of`, no model's files are looked at."""
        stored = self
        if start := given.get("model.init_from"):
            stored = replace(stored, init_from=RunRecord.read(read_checkpoint(checkpoint_file(start))))
        if folder := given.get("data.prepared"):
            with suppress(PacklightError):  # What is wrong with the folder is said once one of its splits is needed.
                stored = replace(stored, prepared=PreparedFolder(str(folder)).manifest)
        of_folder = stored.prepared["model"]["model_name"] if stored.prepared else None
        name = given.get("model.model_name") or given.get("data.model_name") or of_folder or default_model
        if name and files_of and not self.checkpoint.data:
            files = files_of(str(name))
            export = RunRecord.read_export(files)
            stored = replace(stored, export=export, model_name=files.name, is_adapter=bool(files.adapter_config))
        old = [run for run in (stored.checkpoint, stored.trained, stored.init_from) if run.is_before_format_4]
        names = [name for run in old if run.model and (name := run.model.init_args.get("model_name"))]
        starts = (RunRecord.read_export(files_of(name)) for name in names) if files_of else ()
        return replace(stored, earlier_exports=tuple(starts))


def checkpoint_file(name: str | Path) -> str:
    """A checkpoint's path as it is, or for a run's folder, which need not exist yet, the path of its `last.ckpt`."""
    path = Path(name).expanduser()
    is_sharded = path.suffix == ".ckpt" or (path / "meta.pt").exists()
    is_missing_file = not path.exists() and path.suffix.startswith((".ck", ".pt"))
    if "://" in str(name) or path.is_file() or is_sharded or is_missing_file:
        return str(name)
    if is_model_folder(path):
        raise PacklightError(f"{name} holds a model, and is no checkpoint or run. Give it as --data.model_name.")
    return str(path / LAST_FILE)


def is_model_folder(path: Path) -> bool:
    return (path / "config.json").exists() or (path / ADAPTER_CONFIG).exists()


def checkpoint_to_use(name: str | Path, is_fit: bool) -> str | None:
    """The file that `ckpt_path` means. For a folder with no `last.ckpt`, `fit` gets None and starts afresh."""
    file = checkpoint_file(name)
    if file == str(name) or Path(file).exists():
        return file
    is_inside_run = all((Path(file).parent.parent / run_file).exists() for run_file in ("config.yaml", "metrics.csv"))
    if is_fit and not is_inside_run:
        return None
    raise PacklightError(f"{name} is no checkpoint, and no run's folder that has a {LAST_FILE}. Name a checkpoint.")


def run_folder_of(checkpoint: str) -> str:
    """The checkpoint's own folder or, for one of a series in a subfolder, the folder that has the run's config."""
    folder = Path(checkpoint).expanduser().parent
    is_periodic = not (folder / "config.yaml").exists() and (folder.parent / "config.yaml").exists()
    return str(folder.parent if is_periodic else folder)
