"""Writes a command's output to a URL: in full on this machine first, and then by upload."""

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
    """Yields the local path at which to write a file or a folder, which the `is_writer` process then uploads.

    The path is the same each time, so interrupted work can resume. If the upload fails, the local output stays.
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
        is_bucket = "/" not in path.strip("/")  # A bucket has no parent folder, so the file goes inside.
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
    """Uploads a file, or the files of a folder. The file that `last` names goes after all the others."""
    files = sorted((file for file in local.rglob("*") if file.is_file()), key=lambda file: file == local / last)
    with reaching(url, "written") as (system, path):
        for file in files if local.is_dir() else [local]:
            target = f"{path.rstrip('/')}/{file.relative_to(local).as_posix()}" if local.is_dir() else path
            _make_folder(system, target)
            system.put_file(str(file), target)


def _make_folder(system: Any, path: str) -> None:
    """Creates the parent folder, except on an object store, which has no folders and would create a bucket."""
    if not system.async_impl:
        system.makedirs(str(PurePosixPath(path).parent), exist_ok=True)
