"""Writes `docs/signatures.md` from the public names and their docstrings. `make docs` runs it."""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

from docstring_parser import parse

import datamodules
import packlight
import tasks
from datamodules.formats.column_names import Spellings
from datamodules.resume.init_args import parameters_of
from tests.helpers import ROOT

PAGE = ROOT / "docs/signatures.md"
HEADING = """\
# What does this class or function take?

These are the public names, which `packlight`, `datamodules` and `tasks` export. Any other name may change. On the
command line, an option of a DataModule is `--data.NAME`, and one of a model is `--model.NAME`. A task's class takes the
options of its base class too. The page is made from the docstrings.
"""
NOT_FOR_USERS = {
    "BaseDM": "tokenization prepared_splits batch_loaders model_files follow_run planned_steps trainer "
    "open_to_predict hub_commits run_needs served_splits earlier_runs validates record_of_rows serve",
    "BaseTask": "last_outcome last_accumulator last_validation followed_checkpoint load_to_predict",
    "Scorer": "scores lines_apart compares_answers",
    "KTO": "warn_of_imbalance",
    "Row": "check_columns is_wanted unread folder cache image_files",
    "Collator": "left_out count_terms",
    "TaskDataset": "prepared_split",
    "TextEncoder": "noting_prompts pixels",
}
PUBLIC = (*datamodules.__all__, *tasks.__all__)
NOT_BUILT_BY_USERS = ("Row", "Collator", "TaskDataset", "TextEncoder", "Encoded")
ALSO_MET = [datamodules.text.text_encoder.TextEncoder, datamodules.text.span_tokenizer.Encoded]


def prose(text):
    return " ".join((text or "").split())


def call(name, function):
    """The parameters with their defaults. Types are left to the source."""
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"`{name}{inspect.Signature(parameters)}`"


def documented(docstring):
    """A docstring's text, and a line for each of its arguments."""
    parsed = parse(docstring or "")
    return prose(f"{parsed.short_description or ''} {parsed.long_description or ''}"), parsed.params


def options(cls):
    parameters, (text, arguments) = parameters_of(cls), documented(cls.__init__.__doc__)
    defaults = {name: "" if p.default is p.empty else f"={p.default!r}" for name, p in parameters.items()}
    lines = [f"- `{a.arg_name}{defaults[a.arg_name]}`: {prose(a.description)}" for a in arguments]
    return ["Options:", "\n".join(lines)] if lines else [f"{call(cls.__name__, cls.__init__)} {text}".strip()]


def members(cls):
    """The attributes and methods that the class documents. Those that only fill in a parent's are left out."""
    (tree,) = ast.parse(inspect.getsource(cls)).body
    inside = [line for node in tree.body if getattr(node, "name", "") == "__init__" for line in node.body]
    for node, following in pairwise([*inside, None, *tree.body, None]):
        if isinstance(node, ast.FunctionDef):
            name, text = node.name, ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0]).removeprefix(
                "self."
            )
            text = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
            if node in inside and not text:
                continue
        else:
            continue
        is_inherited = any(hasattr(parent, name) for parent in cls.__bases__) and name not in ("forward", "__call__")
        if (
            (name.startswith("_") and name != "__call__")
            or is_inherited
            or name in NOT_FOR_USERS.get(cls.__name__, "").split()
        ):
            continue
        if inspect.isfunction(member := getattr(cls, name, None)):
            yield f"- {call(name, member)}: {prose(text)}".removesuffix(": ")
        elif text or hasattr(cls, "__dataclass_fields__") or issubclass(cls, tuple):
            yield f"- `{name}`: {prose(text)}".removesuffix(": ")


def section(name, value):
    if inspect.isfunction(value):
        text, arguments = documented(value.__doc__)
        lines = "\n".join(f"- `{a.arg_name}`: {prose(a.description)}" for a in arguments)
        return [f"### {name}", call(name, value), text, lines]
    if name == "Batch":
        return ["### Batch", "A dict, with [these keys](batches.md#keys)."]
    if value is Spellings:
        names = {key: words for key, words in vars(value).items() if key.isupper() and isinstance(words, tuple)}
        return ["### Spellings", prose(value.__doc__), "\n".join(f"- `{k}`: {', '.join(v)}" for k, v in names.items())]
    has_constructor = "__init__" in vars(value) and name not in NOT_BUILT_BY_USERS
    parents = [f"Extends `{p.__name__}`." for p in value.__bases__ if p.__name__ in PUBLIC]
    found = "\n".join(members(value))
    opening = " ".join([prose(value.__doc__), *parents])
    return [f"### {name}", opening, *(options(value) if has_constructor else ()), *["Members:", found] * bool(found)]


def page():
    parts = [HEADING.rstrip()]
    for package in (packlight, datamodules, tasks):
        public = {name: getattr(package, name) for name in package.__all__}
        public = {
            name: value for name, value in public.items() if package is packlight or name not in packlight.__all__
        }
        public |= {cls.__name__: cls for cls in ALSO_MET if package is datamodules}
        names = sorted(public, key=str.lower)
        parts += [f"## {package.__name__}", " · ".join(f"[{name}](#{name.lower()})" for name in names)]
        parts += [part for name in names for part in section(name, public[name])]
    return re.sub(r"\n{3,}", "\n\n", "\n\n".join(parts)).rstrip() + "\n"


if __name__ == "__main__":
    Path(PAGE).write_text(page())
