"""Writes files so that a crash or a full disk never leaves a partial file that looks complete."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from datamodules.core.errors import PacklightError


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


@contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Opens a temporary file, which takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open(mode, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
