"""Writes a command's output to a URL: first in full on this machine, and then to its place."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from datamodules.core.digests import digest_of
from datamodules.core.urls import reaching, redacted
from packlight.errors import PacklightError


@contextmanager
def uploading(name: str, cache: Path, is_writer: bool) -> Iterator[str]:
    """Gives the local name under which to write a file or a folder. Only the process that `is_writer` sends it.

    That name is the same each time, so work that was interrupted can go on. If the sending fails, the output stays.
    """
    local = cache / "outbox" / digest_of([redacted(name)]) / PurePosixPath(redacted(name).partition("::")[0]).name
    if is_writer:
        check_reachable(name)
        shutil.rmtree(local, ignore_errors=True)
    yield str(local)
    if is_writer and local.exists():
        try:
            send(local, name)
        except PacklightError as error:
            raise PacklightError(f"{error} Meanwhile, the output is in {local}") from None
        shutil.rmtree(local.parent, ignore_errors=True)


def check_reachable(url: str) -> None:
    """Writes a small file beside the URL and removes it, so that a refusal comes before the work."""
    with reaching(url, "written") as (system, path):
        is_bucket = "/" not in path.strip("/")  # Nothing can stand beside one, so the file goes inside.
        probe = f"{path.rstrip('/')}{'/' * is_bucket}.{uuid.uuid4().hex[:8]}.probe"
        _make_folder(system, probe)
        system.pipe_file(probe, b"")
        with suppress(OSError):  # Some buckets allow no deletion.
            system.rm_file(probe)


def files_at(url: str) -> list[str]:
    """The files at a URL or under it, by their paths from there."""
    with reaching(url, "listed") as (system, path):
        system.invalidate_cache()
        return [name.removeprefix(path).strip("/") for name in system.find(path) if not name.endswith("/")]


def send(local: Path, url: str, last: str = "") -> None:
    """Copies a file, or the files of a folder. The one that is named `last` goes after all the others."""
    files = sorted((file for file in local.rglob("*") if file.is_file()), key=lambda file: file == local / last)
    with reaching(url, "written") as (system, path):
        for file in files if local.is_dir() else [local]:
            target = f"{path.rstrip('/')}/{file.relative_to(local).as_posix()}" if local.is_dir() else path
            _make_folder(system, target)
            system.put_file(str(file), target)


def _make_folder(system: Any, path: str) -> None:
    """An object store has no folders, and would take this for the wish to make a bucket."""
    if not system.async_impl:
        system.makedirs(str(PurePosixPath(path).parent), exist_ok=True)
