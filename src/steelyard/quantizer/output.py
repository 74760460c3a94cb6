"""An output that appears whole or not at all, and takes nothing else with it."""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from steelyard.checkpoint.files import Folder
from steelyard.checkpoint.join import Model
from steelyard.checkpoint.safetensors import SINGLE
from steelyard.errors import BadUsage, Refused
from steelyard.quantizer.folder import FILES
from steelyard.quantizer.target import Target
from steelyard.units import show_bytes

Write = Callable[[int, bytes], None]  # at an offset in the file of weights

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"{path} cannot be written: {error.strerror or error}") from error


def refuse_harm(path: Path, source: Model, target: Target, overwrite: bool) -> None:
    with _writing(path):
        if not path.exists():
            return
        files, is_folder = source.checkpoint.files, target.beside is not None
        own = [files.path(name) for name in source.files if files.is_here(name)]
        if any(path.samefile(each) or path.samefile(each.parent) for each in own):
            raise BadUsage(f"{path} is the source, or holds it; name another output")
        if not (path.is_dir() if is_folder else path.is_file()):
            raise BadUsage(f"{path} exists, and is not a {'folder' if is_folder else 'file'} as this format needs")
        if is_folder and not any(path.iterdir()):
            return
        if is_folder and (foreign := _foreign(path)):
            raise Refused(f"{path} holds {foreign}, which quantize did not write; name another output")
        if not overwrite:
            raise Refused(f"{path} exists; name another output, or add --overwrite")


def _foreign(folder: Path) -> str | None:
    names = {each.name for each in folder.iterdir()}
    is_ours = '"steelyard"' in (Folder(folder).text("config.json") or "")
    return min(names - FILES if is_ours else names, default=None)


@contextmanager
def staged(path: Path, target: Target, accept: Callable[[Path], None]) -> Iterator[Write]:
    """The staging folder's name is fixed, so that a run clears away what a killed one left. `accept` may refuse."""
    staging = path.with_name(f".{path.name}.partial")
    partial = staging / path.name
    with _writing(path), ExitStack() as stack:
        staging.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, lock := os.open(staging, os.O_RDONLY | os.O_NOFOLLOW))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refused(f"another process is writing {path}") from None
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
        if (free := shutil.disk_usage(staging).free) < target.nbytes:
            raise Refused(f"{path} needs {show_bytes(target.nbytes)}, and its disk has {show_bytes(free)} free")

        if target.beside is not None:
            partial.mkdir()
            for name, data in target.beside.items():
                (partial / name).write_bytes(data)
        with (partial if target.beside is None else partial / SINGLE).open("wb") as file:
            file.truncate(target.file_bytes)

            def write(offset: int, data: bytes) -> None:
                file.seek(offset)
                file.write(data)

            yield write
        for each in staging.rglob("*"):
            _sync(each)
        accept(partial)
        _swap(partial, path) if path.is_dir() else partial.replace(path)
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(new: Path, old: Path) -> None:
    """A rename cannot replace a folder. Where the file system cannot swap two, the old one steps aside, whole."""
    exchange = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if exchange and exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    if exchange and (number := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(number, os.strerror(number))
    aside = old.rename(old.with_name(f"{old.name}.before-{os.getpid()}"))
    new.rename(old)
    aside.rename(new)
