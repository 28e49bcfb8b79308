"""A cached index of a model's modules, so that each pass can query them without walking the model again.

A model with adapters has thousands of modules, and a GPU cannot run ahead of Python. So they are listed once. Each
question is then answered from their present attributes, in loops that run inside the interpreter's own C code.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any

from torch import nn
from torch.distributed._composable import _get_registry

_INDEX_ATTRIBUTE = "_packlight_survey"
_CHILDREN, _PRE_HOOKS, _HOOKS = map(itemgetter, ("_modules", "_forward_pre_hooks", "_forward_hooks"))
_NEVER_CALLED = nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.ParameterList
Named = tuple[str, nn.Module]


def module_index_of(root: nn.Module) -> "ModuleIndex":
    """Returns the root's index, which is rebuilt if a module under the root has been added, removed or replaced."""
    index = vars(root).get(_INDEX_ATTRIBUTE)
    if index is None or not index.is_of(root):
        index = vars(root)[_INDEX_ATTRIBUTE] = ModuleIndex(root)
    return index


class ModuleIndex:
    """The modules under a root. The root holds the index, which has no reference back and is not copied or pickled."""

    def __init__(self, root: nn.Module) -> None:
        everything = list(root.named_modules())
        self._children = [
            _CHILDREN(vars(module)) for _, module in everything if not isinstance(module, nn.ParameterDict)
        ]
        self._children_then = list(map(dict, self._children))
        self._named = [(name, module) for name, module in everything[1:] if type(module) not in _NEVER_CALLED]
        self._attributes = [vars(module) for _, module in self._named]
        self._rates = [(name, module, rates) for name, module in self._named if (rates := _dropout_attributes(module))]
        self.identity = object()
        self._found: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def is_of(self, root: nn.Module) -> bool:
        return _CHILDREN(vars(root)) is self._children[0] and self._children == self._children_then

    def having(self, attribute: str) -> list[nn.Module]:
        """The modules that have an instance attribute of this name."""
        has_it = map(dict.__contains__, self._attributes, repeat(attribute))
        return [module for _, module in compress(self._named, has_it)]

    def hooked(self) -> list[Named]:
        """The modules that have a forward hook of either kind."""
        before, after = (compress(self._named, map(hooks, self._attributes)) for hooks in (_PRE_HOOKS, _HOOKS))
        return list(dict.fromkeys(chain(before, after)))

    def random(self, root: nn.Module) -> Iterator[Named]:
        """The modules that would now draw random numbers, for dropout or noise. The root's name is empty."""
        for name, module, rates in (("", root, _dropout_attributes(root)), *self._rates):
            if module.training and any(
                isinstance(rate := getattr(module, attribute), float | int) and rate > 0 for attribute in rates
            ):
                yield name, module

    def inside(self, is_wanted: Callable[[nn.Module], bool]) -> set[nn.Module]:
        """The wanted modules, and all that they contain. The answer is remembered, as for `of_kind`."""
        if (key := ("inside", is_wanted)) not in self._found:
            self._found[key] = {part for module in self.of_kind(is_wanted) for part in module.modules()}
        return self._found[key]

    def composably_checkpointed(self) -> list[nn.Module]:
        return [module for _, module in self.hooked() if has_composable_checkpoint(module)]

    def of_kind(self, is_wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
        """All wanted modules. The answer is remembered, so `is_wanted` must be a plain function of a module's class."""
        if is_wanted not in self._found:
            self._found[is_wanted] = [module for _, module in self._named if is_wanted(module)]
        return self._found[is_wanted]

    def outermost(self, root: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
        """The wanted modules, except those inside another, or that torch's composable checkpointing covers."""
        key = is_wanted, *self.composably_checkpointed()
        if key not in self._found:
            self._found[key] = list(_outermost(root.children(), is_wanted))
        return self._found[key]


def changeable(root: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """The outermost wanted modules under `root`, which may be one itself.

    torch's composable checkpointing keeps no function that could carry a `Change`, so its modules are left out.
    """
    if has_composable_checkpoint(root):
        return []
    return [root] if is_wanted(root) else module_index_of(root).outermost(root, is_wanted)


def has_composable_checkpoint(module: nn.Module) -> bool:
    return "checkpoint" in (_get_registry(module) or ())


def _outermost(modules: Iterable[nn.Module], is_wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    for module in modules:
        if not has_composable_checkpoint(module):
            yield from [module] if is_wanted(module) else _outermost(module.children(), is_wanted)


def _dropout_attributes(module: nn.Module) -> list[str]:
    if isinstance(module, nn.Dropout):
        return ["p"]
    named = (name for name in vars(module) if "drop" in name or "jitter" in name)
    return [
        name for name in named if isinstance(rate := vars(module)[name], float) or (rate == 0 and rate is not False)
    ]
