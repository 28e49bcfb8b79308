"""Which data each of a DataModule's splits is made of. A split is prepared when it is first asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from datamodules.dataset import TaskDataset
from datamodules.errors import PacklightError
from datamodules.preparer import Preparer
from datamodules.reading.sources import resolve
from datamodules.split import Split

SPLITS = ("train", "val", "test", "predict")
DATA_OPTIONS = tuple(f"{split}_data" for split in SPLITS)
_STAGE_SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}


def sample_specs(sample: str) -> dict[str, Any]:
    folder = files("datamodules.samples")
    return {name: folder / f"{sample}.{'train' if name == 'train' else 'eval'}.jsonl" for name in SPLITS}


@dataclass
class Catalog:
    specs: dict[str, Any]
    """The `*_data` options that are set, by split."""
    columns: dict[str, str]
    val_fraction: float
    preparer: Preparer
    new_dataset: Callable[[str], TaskDataset]
    say: Callable[[str], None]
    _opened: dict[str, Split] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Split:
        split = self.get(name)
        if split is None:
            raise PacklightError(f"There is no {name} data. Give some with --data.{name}_data FILE.")
        return split

    def get(self, name: str) -> Split | None:
        origin = "train" if name == "val" and self._holds_out else name
        if origin in self.specs and origin not in self._opened:
            self._open(origin)
        return self._opened.get(name)

    def for_stage(self, stage: str | None) -> list[Split]:
        """What one of Lightning's stages needs or, with no stage, all that there is."""
        names = [_STAGE_SPLITS[stage]] if stage in _STAGE_SPLITS else list(self.specs) or ["train"]
        needed = {name: self[name] for name in names}
        if "train" in needed and (val := self.get("val")):
            needed["val"] = val
        return [needed[name] for name in SPLITS if name in needed]

    @property
    def _holds_out(self) -> bool:
        return "val" not in self.specs and self.val_fraction > 0

    def _open(self, name: str) -> None:
        dataset = self.new_dataset(name)
        whole = self.preparer.load(dataset, resolve(self.specs[name], name, self.columns, dataset.fields))
        splits = [whole]
        if name == "train" and self._holds_out:
            splits = self.preparer.hold_out(whole, self.new_dataset("val"), self.val_fraction)
            if len(splits) == 1:
                self.say("There are too few prompts to hold any out, so there is no validation.")
        for split in splits:
            if not len(split.rows if split.name == "predict" else split.sizes):
                names = ", ".join(source.name for source in split.sources[:3])
                raise PacklightError(f"No example is left in {names or f'{name}_data'} ({split.account()}).")
            self.say(split.account())
        self._opened.update({split.name: split for split in splits})
