"""Writes files so that a crash or a full disk never leaves a partial file that looks complete."""

import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from typing import IO, Any

from datamodules.core.errors import PacklightError

_PARTIAL = re.compile(r"\..+\.\w{8}\.partial")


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
        if not isinstance(cause, OSError) and "(os error" not in str(error):
            raise
        reason = getattr(cause, "strerror", None) or error
        raise PacklightError(f"Cannot write {path}: {reason}. Free some disk space, or choose another place.") from None


def check_writable(name: str | Path) -> None:
    """Raises `PacklightError` unless a file of this name could be made. It leaves nothing behind."""
    if "://" in str(name):
        raise PacklightError(f"{name} is a URL, and Packlight writes only to local or mounted folders. Give a path.")
    path = Path(name).expanduser().absolute()
    try:
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()
        _partial_name(path).exists()  # This fails for a name that is too long.
    except OSError as error:
        raise PacklightError(f"Cannot write {name}: {error.strerror}. Choose another place.") from None


def try_lock(descriptor: int) -> bool | None:
    """Marks an open file as in use until it is closed, which a kill does too.

    The result is False if another process has done so, and None if the system or the file system has no locks.
    """
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    return True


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


@contextmanager
def _partial_for(path: Path, is_folder: bool) -> Iterator[Path]:
    partial = _partial_name(path)
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in filter(_is_abandoned, path.parent.glob(".*.partial")):
            _remove(leftover)
        partial.mkdir() if is_folder else partial.touch()
        try:
            with _held(partial):
                yield partial
        finally:
            _remove(partial)


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def _held(path: Path) -> Iterator[bool]:
    """Holds a file or folder as in use, and says whether it is known that no other process does."""
    with ExitStack() as stack:
        is_ours = False
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            stack.callback(os.close, descriptor)
            if not (is_ours := bool(try_lock(descriptor))):
                stack.close()
        yield is_ours


def _is_abandoned(path: Path) -> bool:
    """Whether this is a temporary file of ours whose writer was killed. An empty one may not have been locked yet."""
    with suppress(OSError):
        has_content = any(path.iterdir()) if path.is_dir() else path.stat().st_size > 0
        if _PARTIAL.fullmatch(path.name) and (has_content or time.time() > path.stat().st_mtime + 1):
            with _held(path) as is_free:
                return is_free
    return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        rmtree(path) if path.is_dir() else path.unlink()
