"""Runs an unedited script, and gives `share_prefixes` every `transformers.Trainer` that the script builds.

usage: python -m packlight.run SCRIPT [ARGUMENTS]
       python -m packlight.run -m MODULE [ARGUMENTS]
"""

import builtins
import os
import runpy
import sys
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


class _TrainerFinder(MetaPathFinder):
    """Patches the Trainer when the script imports it, so the script can set up its environment before torch loads."""

    has_seen_trainer = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "transformers.trainer" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module.Trainer)

            spec.loader.exec_module = execute_and_patch
        return spec

    def _patch(self, cls: Any) -> None:
        construct = cls.__init__

        @wraps(construct)
        def construct_and_share(trainer: Any, *args: Any, **kwargs: Any) -> None:
            from packlight import PacklightError, share_prefixes
            from packlight.rank_logging import Log

            construct(trainer, *args, **kwargs)
            self.has_seen_trainer = True
            try:
                share_prefixes(trainer)
            except PacklightError as error:
                Log().once(f"This {type(trainer).__name__} runs without prefix sharing: {error}")

        cls.__init__ = construct_and_share


def _run_script(script: Path) -> None:
    """Runs a script as Python does. `runpy` would give it a relative `__file__`, or change its `sys.argv[0]`."""
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    module = sys.modules["__main__"] = ModuleType("__main__")
    file = os.path.abspath(script)
    vars(module).update(__file__=file, __builtins__=builtins, __loader__=SourceFileLoader("__main__", file))
    exec(compile(script.read_bytes(), file, "exec"), vars(module))


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    words = sys.argv[1 + is_module :]
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if not words or not (is_module or Path(words[0]).is_file()):
        print(f"There is no script {words[0]}." if words else "Name a script or a module.", __doc__, file=sys.stderr)
        sys.exit(2)
    sys.argv[:] = words
    sys.meta_path.insert(0, finder := _TrainerFinder())
    if is_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        _run_script(Path(words[0]))
    if not finder.has_seen_trainer:
        print(
            f"Packlight shared nothing, because {words[0]} built no transformers Trainer in this process. If it starts "
            "other processes, launch those with packlight.run, as in: accelerate launch -m packlight.run SCRIPT",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
