"""The shape of the code: what is public, which way imports run, and what stands at the top of each package."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import lightning
import pytest

import datamodules
import packlight
import tasks
from tests.helpers import ROOT

PUBLIC = {
    "packlight": "Backbone make_batch share_prefixes sequence_sums target_counts PacklightError from_pickle "
    "savings Savings",
    "datamodules": "PreferenceDM NashPreferenceDM ArenaDM ProcessRewardDM CriticDM SupervisedDM GSM8KDM PretokenizedDM "
    "BaseDM TaskDataset Collator TokenCollator Example Tokens Row Batch Needs target_mask read_messages read_pair "
    "read_dialogue read_battle read_prm800k BadRow DropRow TooLong PacklightError check_choice check_at_least "
    "GroupDM FeedbackDM RatingDM MultiRowDataset Prompt read_answers read_feedback read_prompt "
    "Spellings as_plain_texts with_other_images "
    "with_context context_as_text drop_if_marked_bad Column make_batch with_own_end",
    "tasks": "DPO RewardModel INPO Classifier ProcessRewardModel Critic SFT BaseTask Outcome SaveOnSigterm "
    "ShardedStrategy check_contract Backbone add_reference sequence_sums target_counts GRPO KTO Groups SaveBest "
    "share_prefixes Distill SampleReplies Regression Scorer",
}
DATA_AND_MODELS = ("datamodules", "tasks")
DATA_PARTS = "core options sources formats text store splitting preparing batching resume report base TASK"
MODEL_PARTS = (
    "options backbone losses groups metrics weights reference checkpoints training base evaluation TASK "
    "contract runs commands"
)
LAYERS = [
    "packlight",
    *(f"datamodules.{name}" for name in DATA_PARTS.split()),
    "datamodules",
    *(f"tasks.{name}" for name in MODEL_PARTS.split()),
    "tasks",
    "tasks.cli",
]
"""Each part may import only from those before it. `TASK` stands for the files of the tasks and models."""

MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(file.read_text())
    for package in PUBLIC
    for file in ROOT.glob(f"{package}/**/*.py")
}
TASK_FILES = sorted(
    {
        cls.__module__
        for package, base in ((datamodules, datamodules.BaseDM), (tasks, tasks.BaseTask))
        for cls in (getattr(package, name) for name in package.__all__)
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base
    }
)


def imports(module):
    """Each (module, name) that a module imports anywhere, in a function or for type checking too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, "") if whole in MODULES else (node.module, alias.name)


def is_private(name):
    return name.startswith("_") and name != "_" and not name.endswith("__")


def names_in(module):
    """Every identifier, and every attribute that `getattr` and its relatives are given as a string."""
    nodes = list(ast.walk(MODULES[module]))
    found = [getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg")]
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr")]
    return {
        name for name in (*found, *(getattr(call.args[1], "value", None) for call in calls)) if isinstance(name, str)
    }


def defined_in(module):
    nodes = list(ast.walk(MODULES[module]))
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    definitions = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return definitions | {getattr(node, "attr", None) or getattr(node, "id", "") for node in stored}


def layer(module):
    if module.startswith("packlight"):
        return 0
    part = f"{module.split('.')[0]}.TASK" if module in TASK_FILES else ".".join(module.split(".")[:2])
    return LAYERS.index(part)


@pytest.mark.parametrize("package", [packlight, datamodules, tasks], ids=PUBLIC)
def test_the_public_names_are_the_deliberate_ones(package):
    assert sorted(package.__all__) == sorted(PUBLIC[package.__name__].split())
    assert all(hasattr(package, name) for name in package.__all__)


def test_the_top_of_each_package_holds_only_its_base_and_its_tasks():
    top = {f"{package}.{file.stem}" for package in DATA_AND_MODELS for file in ROOT.glob(f"{package}/[!_]*.py")}
    common = {f"{package}.{name}" for package in DATA_AND_MODELS for name in ("base", "options")}
    assert top == {*TASK_FILES, *common, *(f"tasks.{name}" for name in ("losses", "groups", "metrics", "contract"))}


def test_there_is_no_import_cycle():
    graph = {module: {source for source, _ in imports(module) if source in MODULES} for module in MODULES}
    graph["packlight"] = set()  # It imports a name only when that is first used.
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)  # A cycle raises an error.


def test_imports_run_one_way_through_the_folders():
    edges = [(module, source) for module in MODULES for source, _ in imports(module) if source in MODULES]
    assert edges and [(module, source) for module, source in edges if layer(source) > layer(module)] == []


@pytest.mark.parametrize(
    "part, forbidden",
    [
        ("datamodules", ("train", "benchmarks", "tests", "trl")),
        ("tasks", ("train", "benchmarks", "tests", "trl")),
        ("datamodules.sources", ("torch", "lightning")),
        ("datamodules.formats", ("torch", "lightning")),
        ("datamodules.batching", ("lightning",)),
        ("datamodules.batching.epoch_plan", ("torch",)),
        ("packlight", ("lightning", "datasets", "torchmetrics", "jsonargparse", "datamodules", "tasks", "trl")),
    ],
)
def test_a_part_does_not_import_what_it_must_not_know(part, forbidden):
    found = {(m, source) for m in MODULES if f"{m}.".startswith(f"{part}.") for source, _ in imports(m)}
    assert found and [(module, source) for module, source in found if source.split(".")[0] in forbidden] == []


def private_attributes(module):
    """The private attributes that a module reads from other objects than `self`."""
    nodes = (node for node in ast.walk(MODULES[module]) if isinstance(node, ast.Attribute) and is_private(node.attr))
    return {node.attr for node in nodes if getattr(node.value, "id", "") != "self"}


def test_no_file_uses_a_private_name_that_another_file_defines():
    ours = set().union(*map(defined_in, MODULES)) - {"_attn_implementation"}
    assert [(m, name) for m in MODULES for name in private_attributes(m) & ours - defined_in(m)] == []
    assert [(m, name) for m in MODULES for source, name in imports(m) if source in MODULES and is_private(name)] == []


def test_only_one_file_uses_private_names_of_lightning():
    source = "".join(file.read_text() for file in Path(lightning.__file__).parent.glob("pytorch/**/*.py"))
    theirs = set(re.findall(r"(?:def |self\.)(_[a-z]\w+)", source)) - {"_version"}  # A tensor has that one too.
    users = {m for m in MODULES if private_attributes(m) & theirs - defined_in(m)}
    users |= {m for m in MODULES for source, name in imports(m) if source.startswith("lightning") and is_private(name)}
    assert users == {"datamodules.resume.lightning_internals"}


def test_nothing_is_decided_by_stack_frames_bytecode_or_the_module_of_a_class():
    """A record names a class by its module, and one class tells transformers its own. Neither is a decision.

    The engine asks where a function was written, as nothing else tells a library's loss or hook from a user's.
    """
    signs = {"currentframe", "_getframe", "f_locals", "f_back", "__code__", "__module__"}
    assert {module: found for module in MODULES if (found := names_in(module) & signs)} == {
        "packlight.trainer_loss_checks": {"__module__"},
        "packlight.shareable_calls": {"__module__"},
        "datamodules.resume.run_record": {"__module__"},
        "tasks.weights.loading": {"__module__"},
    }


@pytest.mark.parametrize("module", [*TASK_FILES, "tasks.losses"])
def test_a_task_is_written_with_public_names_only(module):
    """It may also build on another task's file, as a user's variant would."""
    assert sorted(filter(is_private, names_in(module))) == []
    ours = [(source, name) for source, name in imports(module) if source in MODULES]
    public = " ".join(PUBLIC.values()).split()
    assert [(s, name) for s, name in ours if name not in public and s not in (*TASK_FILES, "tasks.losses")] == []
