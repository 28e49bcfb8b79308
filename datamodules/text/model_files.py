"""Locates a model's files, in a folder or at one commit of the hub, and finds an adapter's base model."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError
from transformers.utils import cached_file

from packlight.errors import PacklightError, first_line

ADAPTER_CONFIG = "adapter_config.json"
LOG_IN = "For a gated or private model, log in with `hf auth login`."


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model or an adapter. `name` is a folder or a hub id."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    commits: dict[str, str] = field(default_factory=dict, compare=False)
    """The commit of each hub model that a run has used. `commit` fills it in, and an entry overrides `revision`."""

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    @cached_property
    def commit(self) -> str | None:
        """The hub commit from which all files are taken, or None if the hub has no such model."""
        if self.is_folder:
            return None
        for name in ("config.json", ADAPTER_CONFIG, "tokenizer_config.json"):
            if self.name not in self.commits and (file := self._file(name, self.revision)):
                self.commits[self.name] = file.parent.name
        return self.commits.get(self.name)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments for `from_pretrained`."""
        return {"revision": self.commit or self.revision, "trust_remote_code": self.trust_remote_code}

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        """The adapter's PEFT config. It is empty for a full model."""
        return self.read_json(ADAPTER_CONFIG)

    @cached_property
    def base(self) -> "ModelFiles":
        """The full model: this one, or the base model that the adapter was trained on."""
        if not self.adapter_config:
            return self
        name = self.adapter_config.get("base_model_name_or_path") or ""
        base = replace(self, name=name, revision=self.adapter_config.get("revision"))
        if not name or not base.file("config.json"):
            raise PacklightError(
                f"{self.name} is an adapter for the base model '{name}', which was not found. Set "
                f"base_model_name_or_path in its {ADAPTER_CONFIG}. {LOG_IN}"
            )
        return base

    def file(self, name: str) -> Path | None:
        return self._file(name, self.commit) if self.is_folder or self.commit else None

    def read_json(self, name: str) -> dict[str, Any]:
        """A file's content, which is empty if there is no such file."""
        try:
            return dict(json.loads(file.read_bytes())) if (file := self.file(name)) else {}
        except (ValueError, TypeError) as error:
            raise PacklightError(f"{name} of {self.name} cannot be read: {first_line(error)}") from None

    def not_loaded(self, problem: str, error: BaseException) -> PacklightError:
        configs = (self.read_json(name) for name in ("config.json", "tokenizer_config.json"))
        if (
            isinstance(error, ValueError)
            and not self.trust_remote_code
            and any("auto_map" in config for config in configs)
        ):
            return PacklightError(
                f"{self.name} comes with code of its own. If you trust that, give the model as --data.model_name "
                "with --data.trust_remote_code true. Give the flag in every command, as no checkpoint switches it on."
            )
        if any(isinstance(cause, GatedRepoError) for cause in _causes(error)):
            return PacklightError(
                f"{self.name} is gated. Accept its terms on its page of the hub, and then log in with `hf auth login` "
                "or set HF_TOKEN."
            )
        return PacklightError(f"{problem} ({first_line(error)})")

    def _file(self, name: str, revision: str | None) -> Path | None:
        with suppress(OSError, ValueError):
            if found := cached_file(self.name, name, revision=revision):
                return Path(found)
        return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
