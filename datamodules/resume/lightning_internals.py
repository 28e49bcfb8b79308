"""Every use of Lightning's private state is in this file, which is why Lightning is pinned to one minor version.

Most of it serves two ends. Lightning shows a checkpoint only after `setup`, which is too late to load a tokenizer and
weights as the stored run had them. And its own way to resume depends on the hook in which a checkpoint was saved,
counts micro-batches where a change of ranks needs optimizer steps, and drifts over repeated resumptions.
"""

import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStopping, EarlyStoppingReason
from lightning.pytorch.core import saving
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy, model_parallel
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.call import _call_callback_hooks
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import _restricted_classmethod

from datamodules.options import DataOptions
from datamodules.resume.checkpoint_reading import LAST, LAST_FILE, checkpoint_file, checkpoint_to_use
from datamodules.resume.init_args import arguments_of, parameters_of
from datamodules.resume.migrations import REMOVED_OPTIONS
from datamodules.resume.option_resolver import CHECKPOINT
from datamodules.resume.run_record import Position, RunRecord
from packlight.attribute_patches import replaced
from packlight.errors import PacklightError

_VALIDATION_END, _EPOCH_END = "on_validation_end", "on_train_epoch_end"
_CALLBACK, _FAILED_ACTION = "[Callback]", "packlight_action"
_LAST_FILE = "_packlight_last_file"
_DEVICE_MESHES: dict[Any, Any] = {}
_BEING_LOADED: ContextVar[RunRecord | None] = ContextVar("being_loaded", default=None)


# Seeing a checkpoint before `setup`.


def watch(trainer: Trainer) -> None:
    """Makes each later `fit`, `validate`, `test` or `predict` of this Trainer known to `stored_run`."""
    vars(trainer)["_run"] = partial(_run_watched, trainer)
    vars(trainer._checkpoint_connector)["_parse_ckpt_path"] = partial(_parse_ckpt_path, trainer)


def _parse_ckpt_path(trainer: Any, fn: TrainerFn, path: Any, **options: Any) -> Any:
    """Makes `ckpt_path` take a run's folder, and makes "last" mean the `last.ckpt` in the Trainer's own folder."""
    connector, root, is_fit = trainer._checkpoint_connector, trainer.default_root_dir, fn == TrainerFn.FITTING
    parse = partial(type(connector)._parse_ckpt_path, connector, fn, **options)
    vars(trainer).pop(_LAST_FILE, None)
    if path == LAST:
        with warnings.catch_warnings(action="ignore"):  # Lightning warns if its own callbacks have saved none.
            callbacks_last = parse(LAST)
        if callbacks_last:
            saved = [file for file in (callbacks_last, os.path.join(root, LAST_FILE)) if os.path.isfile(file)]
            return max(saved, key=os.path.getmtime) if callbacks_last in saved else callbacks_last
        if others := sorted(Path(root).glob("last-v*.ckpt")):
            raise PacklightError(
                f'Several runs have saved in {root}, so "last" could be {LAST_FILE} or {others[-1].name}. Name the '
                "checkpoint, and give each run a default_root_dir of its own."
            )
        path = root
    is_lightnings = path in (None, "best", "hpc") or str(path).startswith("registry") or "://" in str(path)
    if is_lightnings or isinstance(trainer.strategy, DeepSpeedStrategy):  # DeepSpeed's checkpoint is a folder itself.
        return parse(path)
    if is_fit and (last := checkpoint_file(path)) != str(path):
        is_own_folder = Path(root).resolve() in (Path.cwd().resolve(), Path(last).parent.resolve())
        vars(trainer)[_LAST_FILE] = last if is_own_folder else None
        if is_own_folder and checkpoint_to_use(path, is_fit) is None:
            rank_zero_info(f"{path} has no {LAST_FILE} yet, so the run starts from its beginning.")
            return parse(None)
    return parse(checkpoint_to_use(path, is_fit=False))


def asked_last_file(trainer: Trainer) -> str | None:
    """If this `fit` was given "last" or a run's folder, the file that it therefore has to keep up to date."""
    return vars(trainer).get(_LAST_FILE)


def stored_run(trainer: Trainer | None) -> RunRecord | None:
    """The record of the checkpoint that is being restored, by the running Trainer or in a `restoring` block."""
    call = getattr(trainer, "_packlight_call", None)
    return call.record if call else _BEING_LOADED.get()


@contextmanager
def restoring(checkpoint: dict[str, Any]) -> Iterator[None]:
    """Makes a checkpoint known to `stored_run` while it is restored outside a Trainer's run."""
    before = _BEING_LOADED.set(RunRecord.read(checkpoint))
    try:
        yield
    finally:
        _BEING_LOADED.reset(before)


def _run_watched(trainer: Any, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
    call = _RunningCall(trainer, ckpt_path, weights_only)
    with (
        replaced(trainer, "_packlight_call", call),
        replaced(trainer.strategy, "load_checkpoint", call.load_checkpoint),
        replaced(trainer.profiler, "profile", call.profile),
    ):
        return type(trainer)._run(trainer, model, ckpt_path=ckpt_path, weights_only=weights_only)


class _RunningCall:
    """Knows the checkpoint of one call of a Trainer, and the hooks that are running."""

    def __init__(self, trainer: Any, path: Any, weights_only: bool | None) -> None:
        self._strategy, self._path, self._weights_only = trainer.strategy, path, weights_only
        self._profile = partial(type(trainer.profiler).profile, trainer.profiler)
        self._loaded: dict[str, Any] = {}
        self.actions: list[str] = []

    @cached_property
    def record(self) -> RunRecord | None:
        """Reads the checkpoint early, and keeps it for Lightning. A strategy that shards reads its own tensors."""
        if not self._path:
            return None
        if type(self._strategy).load_checkpoint is Strategy.load_checkpoint:
            self._loaded = self.load_checkpoint(self._path, self._weights_only)
            return RunRecord.read(self._loaded)
        file = Path(self._path, "meta.pt") if Path(self._path).is_dir() else Path(self._path)
        with suppress(OSError, RuntimeError, pickle.UnpicklingError):  # The strategy will report what is wrong.
            return RunRecord.read(torch.load(file, "cpu", weights_only=self._weights_only, mmap=True))
        return None

    def load_checkpoint(self, path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        loaded, self._loaded = self._loaded, {}
        return loaded or type(self._strategy).load_checkpoint(self._strategy, path, weights_only=weights_only)

    @contextmanager
    def profile(self, action: str) -> Iterator[Any]:
        """Tracks the running hooks. Lightning tells its profiler of each hook that it calls, and of its callback."""
        self.actions.append(action)
        try:
            with self._profile(action) as profiled:
                yield profiled
        except Exception as error:
            vars(error).setdefault(_FAILED_ACTION, action)
            raise
        finally:
            self.actions.pop()


class LoadsWithRecord:
    """A base class whose `load_from_checkpoint` makes the checkpoint known to `stored_run` from the start."""

    @_restricted_classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Any:
        """Loads a checkpoint as Lightning does. A DataModule trusts remote code only if this call says so."""
        load_state = saving._load_state

        def load_with_record(cls: Any, checkpoint: dict[str, Any], **options: Any) -> Any:
            is_data = issubclass(cls, LightningDataModule)
            removed = set(REMOVED_OPTIONS) - parameters_of(cls).keys()
            for name in (*DataOptions.names("is_not_stored"), *removed) if is_data else ():
                checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY].pop(name, None)
            with restoring(checkpoint):
                loaded: Any = load_state(cls, checkpoint, **options)
                sources = arguments_of(loaded).sources
                sources |= dict.fromkeys(checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY].keys() - kwargs, CHECKPOINT)
                if is_data:
                    loaded.follow_run(_BEING_LOADED.get())
                return loaded

        if args and isinstance(args[0], str | Path):
            args = checkpoint_to_use(args[0], is_fit=False), *args[1:]
        with replaced(saving, "_load_state", load_with_record):
            return super().load_from_checkpoint(*args, **kwargs)  # type: ignore[misc]


# Saving and restoring the position of the loops.


def position_of(trainer: Trainer) -> Position:
    """Where the run would go on. A checkpoint from the middle of an optimizer step repeats that step."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    epoch, batch = divmod(batches.processed, max(1, int(min(trainer.num_training_batches, 2**62))))
    hook, saver, later = _running_callback(trainer)
    is_after_batch = batches.completed < batches.processed or (trainer.validating and batches.processed > 0)
    repeated = batch % trainer.accumulate_grad_batches
    is_past_step = is_after_batch and not repeated
    # EarlyStopping and the savers come last at an epoch's end. If an earlier callback saves, all of it runs again.
    is_last_round = hook == _EPOCH_END and isinstance(saver, EarlyStopping | Checkpoint)
    if is_last_round:
        later = [callback for callback in later if isinstance(callback, EarlyStopping | Checkpoint)]
    epochs: Any = trainer.fit_loop.epoch_progress.current
    has_ended = epochs.processed > epochs.completed and (is_last_round or not hook)
    return Position(
        epoch=epoch,
        step=batch // trainer.accumulate_grad_batches,
        epoch_end_pending=trainer.current_epoch < epoch,
        validation_pending=is_past_step and hook != _VALIDATION_END,
        plateau_pending=is_past_step,
        repeated=(repeated - (is_after_batch and hook != _VALIDATION_END), trainer.accumulate_grad_batches),
        hook=_EPOCH_END if has_ended else hook * (hook == _VALIDATION_END),
        waiting=[callback.state_key for callback in later],
        metrics={k: v.detach().cpu() for k, v in trainer.callback_metrics.items() if isinstance(v, torch.Tensor)},
    )


def _running_callback(trainer: Any) -> tuple[str, Any, list[Any]]:
    """The hook that a callback is running, that callback, and those that come after it. All are empty if none is."""
    call = getattr(trainer, "_packlight_call", None)
    for action in reversed(call.actions if call else []):
        for at, callback in enumerate(trainer.callbacks):
            if action.rpartition(".")[0] == _CALLBACK + callback.state_key:
                return action.rpartition(".")[2], callback, trainer.callbacks[at + 1 :]
    return "", None, []


def record_in_restoration(trainer: Trainer) -> RunRecord:
    return RunRecord.read(trainer._checkpoint_connector._loaded_checkpoint)


def restore_position(trainer: Trainer, stored: Position, on_start: Callable[[], Position]) -> None:
    """Makes the run start as a fresh one would, with its counters at the position, and do what was left to do there.

    Call this while the checkpoint is restored. `on_start` is called when training begins, and gives the final position,
    which is in the same epoch as the `stored` one.
    """
    fit_loop: Any = trainer.fit_loop
    loop = fit_loop.epoch_loop
    saved = trainer._checkpoint_connector._loaded_checkpoint.pop("loops")["fit_loop"]
    loop.automatic_optimization.optim_progress.load_state_dict(
        saved["epoch_loop.automatic_optimization.optim_progress"]
    )
    loop.manual_optimization.optim_step_progress.load_state_dict(
        saved["epoch_loop.manual_optimization.optim_step_progress"]
    )
    closing = stored.epoch_end_pending
    fit_loop.epoch_progress.reset()
    fit_loop.epoch_progress.increment_by(stored.epoch - closing)

    def reset_to_position() -> None:
        del loop.reset
        loop.reset()
        position = on_start()
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        done = position.step * accumulation
        loop.batch_progress.reset()
        loop.batch_progress.total.increment_by(position.epoch * batches + done)
        loop.batch_progress.current.increment_by(batches if closing else done)
        loop._batches_that_stepped = position.epoch * -(-batches // accumulation) + position.step
        if trainer.lightning_module.automatic_optimization:  # That differs only if an epoch has been begun anew.
            loop._batches_that_stepped = trainer.global_step
        if trainer.current_epoch == 0:
            iter(fit_loop._data_fetcher)  # A loader of the user's may have started before the position was known.
        loop.batch_progress.is_last_batch = closing
        _finish_step(trainer, position)
        _validate_only_once(trainer, *position.repeated)
        _stay_stopped(trainer)
        if position.hook == _EPOCH_END and loop.done:
            _end_epoch_for_only(trainer, position.waiting)

    loop.reset = reset_to_position


def _finish_step(trainer: Trainer, position: Position) -> None:
    """Does what follows an optimizer step and had not been done: validation, its callbacks, and plateau schedules."""
    loop: Any = trainer.fit_loop.epoch_loop
    device, is_due = trainer.strategy.root_device, loop._should_check_val_fx(trainer.fit_loop._data_fetcher)
    trainer.callback_metrics.update({name: value.to(device) for name, value in (position.metrics or {}).items()})
    is_monitored = trainer.early_stopping_callbacks or any(
        config.reduce_on_plateau for config in trainer.lr_scheduler_configs
    )
    loop._batches_that_stepped -= 1
    trainer.validating = True
    if position.validation_pending and is_due:
        loop.val_loop.run()
    elif position.hook == _VALIDATION_END:
        with _only_callbacks(trainer, position.waiting):
            _call_callback_hooks(trainer, _VALIDATION_END)
    elif position.metrics is None and position.epoch_end_pending and is_due and is_monitored:
        with _only_callbacks(trainer, []):
            loop.val_loop.run()
    trainer.training = True
    loop._batches_that_stepped += 1
    if position.plateau_pending:
        loop.update_lr_schedulers("step", update_plateau_schedulers=True)


def _validate_only_once(trainer: Trainer, batches: int, accumulation: int) -> None:
    """Skips validation after the first batches of a repeated step, as the callbacks have already counted it."""
    loop: Any = trainer.fit_loop.epoch_loop
    if batches > 0 and accumulation == trainer.accumulate_grad_batches:
        last = loop.batch_progress.total.processed + batches

        def is_due(fetcher: Any) -> bool:
            if loop.batch_progress.total.processed >= last:
                del loop._should_check_val_fx
            return False

        loop._should_check_val_fx = is_due


def _stay_stopped(trainer: Trainer) -> None:
    stoppers: list[EarlyStopping] = trainer.early_stopping_callbacks
    if not trainer.should_stop and any(
        stopper.stopping_reason != EarlyStoppingReason.NOT_STOPPED for stopper in stoppers
    ):
        trainer.should_stop = True
        rank_zero_info("This run had stopped early, and stays stopped. To train on, resume it without EarlyStopping.")


def _end_epoch_for_only(trainer: Trainer, waiting: list[str]) -> None:
    """Ends the epoch once more, for the schedulers and for those callbacks that had not had their turn."""
    fit_loop: Any = trainer.fit_loop

    def on_advance_end() -> None:
        del fit_loop.on_advance_end
        with replaced(trainer.lightning_module, _EPOCH_END, lambda: None), _only_callbacks(trainer, waiting):
            fit_loop.on_advance_end()

    fit_loop.on_advance_end = on_advance_end


@contextmanager
def _only_callbacks(trainer: Any, keys: list[str]) -> Iterator[None]:
    """Lets only the callbacks in `keys` run the hooks that end a validation or an epoch. All still save their state."""
    with ExitStack() as stack:
        for callback in trainer.callbacks:
            for hook in () if callback.state_key in keys else (_VALIDATION_END, _EPOCH_END):
                stack.enter_context(replaced(callback, hook, lambda *args: None))
        yield


# Other uses of Lightning's private state.


def is_missing_metric(trainer: Any, error: BaseException) -> bool:
    """Whether the error comes from a callback that monitors a metric which the run does not log."""
    failed = getattr(error, _FAILED_ACTION, "").rpartition(".")[0].removeprefix(_CALLBACK)
    monitors = [getattr(callback, "monitor", None) for callback in trainer.callbacks if callback.state_key == failed]
    return not isinstance(error, PacklightError) and any(m and m not in trainer.callback_metrics for m in monitors)


def is_handing_back(trainer: Trainer | None) -> bool:
    """Whether this is a process of `ddp_spawn` that has finished, and whose state dict now goes to the main one."""
    is_spawned = trainer is not None and isinstance(trainer.strategy.launcher, _MultiProcessingLauncher)
    return trainer is not None and is_spawned and trainer.state.finished


def set_hparams(data: LightningDataModule, hparams: dict[str, Any]) -> None:
    data._hparams = hparams


def avoid_inference_mode(trainer: Trainer) -> None:
    """Makes evaluation run under `no_grad`, as `Trainer(inference_mode=False)` does."""
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def shard_over_all_devices(strategy: Any) -> None:
    """Makes a `ModelParallelStrategy` shard over all devices.

    Built before they are counted, it would use only nodes.
    """
    strategy._data_parallel_size = strategy.num_nodes * strategy.num_processes


def reusing_device_mesh() -> AbstractContextManager[None]:
    """Makes a run reuse the last run's device mesh. Each new mesh makes process groups, whose threads never end."""
    make = model_parallel._setup_device_mesh

    def reused(*sizes: Any) -> Any:
        key = torch.distributed.group.WORLD, *sizes
        if key not in _DEVICE_MESHES:
            _DEVICE_MESHES.clear()
            _DEVICE_MESHES[key] = make(*sizes)
        return _DEVICE_MESHES[key]

    return replaced(model_parallel, "_setup_device_mesh", reused)


def others_signal_handlers(installed: Any) -> list[Any]:
    """The signal handlers inside the `installed` one, less Lightning's own. Lightning keeps earlier ones in a list."""
    handlers = getattr(installed, "signal_handlers", [installed])
    return [handler for handler in handlers if not isinstance(getattr(handler, "__self__", None), _SignalConnector)]


class FlagsBeatCheckpoint:
    """A base class for a `LightningCLI`, which would otherwise let a checkpoint's options beat the user's flags."""

    def _parse_ckpt_path(self) -> None:
        pass


def validate_at_end(trainer: Trainer) -> None:
    """Validates once more as `fit` ends. Callbacks take it for `validate`, so it changes no checkpoint or schedule."""
    state = trainer.state
    with (
        replaced(state, "fn", TrainerFn.VALIDATING),
        replaced(state, "stage", RunningStage.VALIDATING),
        replaced(trainer.validate_loop, "verbose", False),
        replaced(trainer.validate_loop, "inference_mode", False),
    ):
        trainer.validate_loop.run()
