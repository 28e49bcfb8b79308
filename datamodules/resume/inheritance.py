"""Says which options a DataModule takes over from the run that trained its model, so that the model scores the same."""

from typing import Any

from datamodules.core.errors import PacklightError
from datamodules.options import VERBATIM, DataOptions
from datamodules.resume.arguments import RecordsArguments, parameters_of
from datamodules.resume.record import RunRecord, class_path

_IN_EVERY_TASK = ("system", "tools")
"""The fields whose `defaults` reach the model's input under any DataModule that reads them."""
_IN_THE_FILES = ("model_name", "revision", "chat_template_kwargs", "special_tokens")


def lineage(cls: type) -> list[str]:
    """The paths of a class, and of those between it and the base that all tasks share."""
    return [class_path(parent) for parent in cls.__mro__[: cls.__mro__.index(RecordsArguments) - 1]]


def is_related(record: RunRecord, cls: type) -> bool:
    """Whether the class is one of the record's, extends one or is extended by one, so that options mean the same."""
    recorded = {recipe.class_path for recipe in (record.model, record.data) if recipe}
    return class_path(cls) in record.lineage or not recorded.isdisjoint(map(class_path, cls.__mro__))


def inherited_options(record: RunRecord, cls: Any) -> dict[str, Any]:
    """Those of the run's options that decide what its model is fed, as far as this DataModule class takes them."""
    stored = record.data.init_args if record.data else {}
    options = {name: stored[name] for name in DataOptions.names("goes_with_weights") if stored.get(name) is not None}
    if is_related(record, cls):
        of_task = stored.keys() - {*DataOptions.names(), *cls.non_scoring_options}
        options |= {k: v for k, v in stored.items() if k in of_task or k in DataOptions.names("shapes_scores")}
    elif defaults := stored.get("defaults"):
        read = {k: v for k, v in defaults.items() if k in _IN_EVERY_TASK and k in cls.dataset_class.fields}
        options |= {"defaults": read} if read else {}
    return {name: value for name, value in options.items() if name in parameters_of(cls)}


def exported_options(record: RunRecord, cls: type) -> dict[str, Any]:
    """What an export records of them. The rest is in its tokenizer's files, and no source or filter is published."""
    options = {name: value for name, value in inherited_options(record, cls).items() if name not in _IN_THE_FILES}
    return {name: value for name, value in options.items() if name != "chat_template" or value == VERBATIM}


def passes_on(export: RunRecord, is_training: bool) -> bool:
    """A classifier goes on with its task. A language model that is trained further starts one of the user's choice."""
    return export.data is not None and (export.has_head or not is_training)


def check_sample_fits(run: RunRecord, split: str) -> None:
    """For a DataModule that has no data but its bundled sample, whose scores say nothing of a model for other data."""
    if run.is_on_sample is False:
        raise PacklightError(
            "No data was given, and this model was not trained on the bundled sample. Give some with "
            f"--data.{split}_data FILE."
        )
