"""Writes files so that a crash or a full disk never leaves a partial file that looks complete."""

import errno
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from typing import IO, Any

from filelock import FileLock, Timeout

from datamodules.core.urls import redacted
from packlight.errors import PacklightError

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space, or choose another place."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Choose a place that you may write to."),
}
_swept: set[Path] = set()
"""The folders that this run has already cleared of partial files left by killed processes."""


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns a failed write into a message for the user.

    The cause is not always an `OSError`: torch wraps it in a `RuntimeError`, and Rust libraries only quote its text.
    """
    try:
        yield
    except PacklightError:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if quoted := re.search(r"\(os error (\d+)\)", str(error)):
            cause = OSError(int(quoted[1]), os.strerror(int(quoted[1])))
        if not isinstance(cause, OSError):
            raise
        raise _cannot_write(path, cause) from None


def _cannot_write(path: str | Path, cause: OSError) -> PacklightError:
    remedy = _REMEDIES.get(cause.errno or 0, "Choose another place.")
    return PacklightError(f"Cannot write {path}: {cause.strerror or cause}. {remedy}")


def check_writable(name: str | Path) -> None:
    """Raises `PacklightError` unless a file of this name could be made. It leaves nothing behind."""
    sweep_again()
    if "://" in str(name):
        raise PacklightError(
            f"{redacted(str(name))} is a URL, and this must be in a local or mounted folder. Give a path."
        )
    path = Path(name).expanduser().absolute()
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
        Path(f"{_partial_name(path)}.lock").exists()  # This fails for a name that is too long.
    except OSError as error:
        raise _cannot_write(name, error) from None


@contextmanager
def claiming(path: Path) -> Iterator[bool]:
    """Locks a path until the block or the process ends. Yields False if another process holds the lock."""
    lock = FileLock(f"{path}.lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
        _remove(Path(lock.lock_file))


@contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Opens a temporary file, which takes the place of `path` only once it is complete."""
    with _partial_for(path, is_folder=False) as partial:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Gives a temporary folder, which is renamed to `path` once the block has ended without an error."""
    with _partial_for(path, is_folder=True) as partial:
        yield partial
        partial.rename(path)


def partial_folder(path: Path) -> AbstractContextManager[Path]:
    """A temporary folder beside `path`. If its process is killed, the next run that writes there removes it."""
    return _partial_for(path, is_folder=True)


@contextmanager
def _partial_for(path: Path, is_folder: bool) -> Iterator[Path]:
    """Yields a hidden file or folder beside `path`, after removing any that killed processes left there."""
    partial = _partial_name(path)
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep_once(path.parent.absolute())
        with claiming(partial):
            partial.mkdir() if is_folder else partial.touch()
            try:
                yield partial
            finally:
                _remove(partial)


def sweep_again() -> None:
    """Makes the next write to each folder clear stale partial files again, since one process may hold several runs.

    A run calls this when it checks its outputs or opens its sources.
    """
    _swept.clear()


def _sweep_once(folder: Path) -> None:
    """Removes a folder's stale partial files, once per run. Listing a cache for each shard would be quadratic."""
    if folder not in _swept:
        for leftover in folder.glob(".*.????????.partial"):
            with suppress(OSError), claiming(leftover) as is_abandoned:
                if is_abandoned:
                    _remove(leftover)
        _swept.add(folder)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def _remove(path: Path) -> None:
    with suppress(OSError):
        rmtree(path) if path.is_dir() else path.unlink()
