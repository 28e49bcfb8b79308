"""Lists and reads files at fsspec URLs. A URL may hold a credential, so any shown or stored is first `redacted`."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import xxhash

from datamodules.core.digests import digest_of
from packlight.errors import PacklightError

_URL = re.compile(r"\w[\w+.-]*(://|::\w)")
_LOGIN = re.compile(r"(https?://)[^/\s]*@|(\w://)[^/\s:@]*:[^\s@]*@", re.IGNORECASE)
_QUERY = re.compile(r"""(https?://[^\s?'"]*)\?[^\s'"]*|(://[^\s?'"]*)\?[\w-]+=[^\s'"]*""", re.IGNORECASE)
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "crc32c", "generation", "blob_id")
"""The keys under which remote stores give a version tag that changes with a file's content."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(_URL.match(name))


def redacted(text: str) -> str:
    """The text, without the password, token or signature of any URL in it."""
    for pattern in (_LOGIN, _QUERY):
        text = pattern.sub(lambda match: match[1] or match[2], text)
    return text


def file_under(url: str, name: str) -> str:
    """The URL of a file in a folder. Any query stays at the end."""
    folder, mark, query = url.partition("?")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"


@contextmanager
def reaching(url: str, purpose: str) -> Iterator[tuple[Any, str]]:
    """Gives the URL's file system and path. Whatever goes wrong in the block becomes a message for the user."""
    try:
        yield fsspec.url_to_fs(url)
    except PacklightError:
        raise
    except Exception as error:  # Each store's client has error types of its own.
        cause = " ".join(f"{type(error).__name__}, {error}".split())
        for secret in filter(None, re.findall(r"://[^/\s:@]*:([^\s@]*)@", url)):
            cause = cause.replace(secret, "…")
        is_for_s3 = isinstance(error, ImportError) and url.startswith("s3")
        remedy = (
            'Install it with: pip install "packlight[s3]"'
            if is_for_s3
            else "Check the URL, the network and your credentials, and run this again."
        )
        raise PacklightError(
            f"{redacted(url)} cannot be {purpose} at its store ({redacted(cause)[:300]}). {remedy}"
        ) from None


@dataclass(frozen=True)
class RemoteFile:
    """A file at a URL. It holds no connection, so a forked process opens a new one."""

    url: str = field(repr=False)
    """The URL of the file, or of the glob or folder in which the file was found."""
    path: str = field(repr=False)
    shown: str
    size: int | None
    version: str

    def __str__(self) -> str:
        return self.shown

    @property
    def name(self) -> str:
        return PurePosixPath(self.shown).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.shown).suffix

    def digest(self) -> str:
        """The file's digest. A version tag saves the download, unless the URL has a query: tags hold for one only."""
        if self.version and "?" not in self.path:
            return digest_of([self.shown, self.size, self.version])
        with self._reading() as system, system.open(self.path, "rb", block_size=0) as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()

    def copy_to(self, target: Path) -> None:
        with self._reading() as system:
            system.get_file(self.path, str(target))
            system.invalidate_cache()
            if self.version and _version_of(system.info(self.path)) not in (self.version, ""):
                raise OSError("it has changed since it was listed")
            if self.size not in (None, target.stat().st_size):
                raise OSError(f"{target.stat().st_size} of its {self.size} bytes arrived")

    @contextmanager
    def _reading(self) -> Iterator[Any]:
        try:
            with reaching(self.url, "read") as (system, _):
                yield system
        except PacklightError as error:
            raise PacklightError(str(error).replace(redacted(self.url), self.shown, 1)) from None


def list_files(url: str) -> tuple[list[RemoteFile], str | None]:
    """The files of a URL, a glob or a folder with its subfolders, in order, and the folder's name if it is one."""
    with reaching(url, "listed") as (system, path):
        system.invalidate_cache()
        after_host, folder = redacted(url).partition("::")[0].partition("://")[2].partition("/")[2], None
        if re.search(r"[*?[]", after_host or path):
            found = system.glob(path, detail=True)
        elif (info := system.info(path))["type"] == "directory":
            found, folder = system.find(path, detail=True), redacted(system.unstrip_protocol(path)).rstrip("/")
        else:
            found = {path: info}
        files = [
            RemoteFile(url, name, redacted(system.unstrip_protocol(name)), info.get("size"), _version_of(info))
            for name, info in sorted(found.items())
            if info["type"] == "file"
            and not name.endswith("/")
            and (name == path or "/." not in name[len(path.split("*")[0]) - 1 :])
        ]
    return files, folder


def _version_of(info: dict[str, Any]) -> str:
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
