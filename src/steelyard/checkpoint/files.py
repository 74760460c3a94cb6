"""The files of a checkpoint, wherever they are."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from steelyard.errors import Unreadable

T = TypeVar("T")

MAX_HEADER_BYTES = 128 << 20  # also of a JSON file; the largest in use are about 30 MB
MAX_TENSORS = 1_000_000  # a trillion-parameter model has about 200,000

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(label: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreadable(f"{label}: {error.strerror or error}") from error


def refuse_lfs_pointer(head: bytes, label: str) -> None:
    if head.startswith(_LFS_POINTER):
        raise Unreadable(f"{label} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def parse_object(text: str | bytes, label: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"{label} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise Unreadable(f"{label} must hold a JSON object")
    return value


class Files(ABC):
    origin: str
    names: frozenset[str]
    commit: str | None = None  # of a repository

    def label(self, name: str) -> str:
        return f"{self.origin.rstrip('/')}/{name}"

    @abstractmethod
    def path(self, name: str) -> Path:
        """The file on this machine, fetched if need be."""

    def is_here(self, name: str) -> bool:
        return True

    def size(self, name: str) -> int:
        with reading(self.label(name)):
            return self.path(name).stat().st_size

    def read(self, name: str, offset: int, length: int) -> bytes:
        """Up to `length` bytes; fewer where the file ends."""
        with reading(self.label(name)), self.path(name).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)

    def each(self, fetch: Callable[["Files", str], T], names: Sequence[str]) -> Iterator[T]:
        """`fetch` for each of many files, in order."""
        return (fetch(self, name) for name in names)

    def text(self, name: str) -> str | None:
        if name not in self.names:
            return None
        label = self.label(name)
        if self.size(name) > MAX_HEADER_BYTES:
            raise Unreadable(f"{label} is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        with reading(label):
            data = self.path(name).read_bytes()
        refuse_lfs_pointer(data, label)
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise Unreadable(f"{label} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error

    def json(self, name: str) -> dict[str, Any] | None:
        text = self.text(name)
        return None if text is None else parse_object(text, self.label(name))


class Folder(Files):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.origin = str(folder)
        with reading(folder):
            self.names = frozenset(path.name for path in folder.iterdir() if path.is_file())

    def path(self, name: str) -> Path:
        return self._folder / name
