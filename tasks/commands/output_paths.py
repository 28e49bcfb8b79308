"""Checks a command's output path or URL before any work is done, and uploads the output to a URL afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from datamodules import PacklightError
from datamodules.core.atomic_writes import check_writable
from datamodules.core.url_upload import files_at, uploading
from datamodules.core.urls import is_url, redacted
from datamodules.preparing.cache import cache_folder
from datamodules.sources.source import named_files, named_urls


@contextmanager
def output_file(name: str | None, inputs: list[Any], cache_dir: str | None) -> Iterator[Any]:
    """Yields the local path to write, or None without a name. Refuses to overwrite any of the sources in `inputs`."""
    if name is None:
        yield None
        return
    name = name.removeprefix("file://")
    if is_url(name):
        if (shown := redacted(name)).endswith("/"):
            raise PacklightError(f"{shown} is a folder. Give a file name.")
        is_named = any(
            fnmatch(shown, pattern) for url in named_urls(inputs) for pattern in (url, f"{url.rstrip('/')}/*")
        )
        is_input = is_named and bool(files_at(name))
    else:
        check_writable(name)
        if (path := Path(name).expanduser()).is_dir():
            raise PacklightError(f"{path} is a folder. Give a file name.")
        is_input = path.exists() and any(map(path.samefile, named_files(inputs)))
    if is_input:
        raise PacklightError(f"{redacted(name)} is an input of this run. Give another file name.")
    with anywhere(name, cache_dir) as local:
        yield Path(local).expanduser()


@contextmanager
def anywhere(name: str, cache_dir: str | None) -> Iterator[str]:
    """Yields a local path for a file or folder. If `name` is a URL, the first rank uploads it when the block ends."""
    if not is_url(name):
        yield name
        return
    with uploading(name, cache_folder(cache_dir), rank_zero_only.rank == 0) as local:  # type: ignore[attr-defined]
        yield local
