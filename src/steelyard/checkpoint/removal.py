"""What removing a model from the Hugging Face cache deletes, worked out before anything is.

Only what was downloaded into the repository's own folder is deleted. No link is followed, since one may lead to a
user's files, which the library's `delete_files` would take for a blob. Its `delete_revisions` is no safer: it finds
a commit in whichever repository has it first, and a fork has the same ones.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from steelyard.checkpoint.files import reading
from steelyard.checkpoint.gguf_choice import files_meant, is_mmproj
from steelyard.checkpoint.gguf_header import SPLIT
from steelyard.checkpoint.hub_cache import Snapshot, cache_folder, cached_repositories, closest_repository, snapshots
from steelyard.checkpoint.locate import split_hub_id
from steelyard.errors import BadUsage, Refused

_CACHE_OWN = ("blobs", "refs", "snapshots", "trees", ".no_exist")
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_FETCHED_WITH_ANY = {"config.json", ".gitattributes"}  # which are no reason to keep a repository; nor is an mmproj


@dataclass(frozen=True)
class Removal:
    repo: str
    folder: Path
    whole: bool  # the repository, and not one of its GGUFs or commits
    entries: frozenset[Path]  # files and links
    freed: int
    kept: list[Path]  # a user's files in the folder, and those that its links lead to

    def execute(self) -> None:
        blobs = frozenset(entry for entry in self.entries if entry.parent == self.folder / "blobs")
        none = frozenset[Path]()
        try:
            # The library also deletes a blob from the store that repositories share, once none of them uses it.
            DeleteCacheStrategy(self.freed, blobs, none, none, none, self.entries - blobs, self.folder.parent).execute()
        except OSError as error:
            raise Refused(f"{error.filename} cannot be deleted: {error.strerror}") from error
        for folder, _, _ in os.walk(self.folder, topdown=False):
            if self.whole or Path(folder).is_relative_to(self.folder / "snapshots"):
                with suppress(OSError):  # it is not empty
                    Path(folder).rmdir()


def plan_removal(name: str, revision: str | None = None) -> Removal:
    if os.path.lexists(os.path.expanduser(name)):  # noqa: PTH111 (never raises)
        raise BadUsage(
            f"{name} is a file or folder of yours, and rm deletes only downloads; "
            "if a download has the same name, run rm from another folder"
        )
    cached = cached_repositories()
    repo, tag = (name, None) if name in cached else split_hub_id(name)  # an old id, such as gpt2, has no organisation
    if repo not in cached:
        close = closest_repository(repo)
        hint = f"did you mean {close}?" if close else "see `steelyard list`"
        raise Refused(f"{repo} is not downloaded; {hint}")
    folder = cache_folder().resolve() / cached[repo].name
    with reading(folder):
        removal = _plan(repo, folder, tag, revision)
    for parent in {entry.parent for entry in removal.entries}:
        if not os.access(parent, os.W_OK | os.X_OK):
            raise Refused(f"{name} cannot be removed: {parent} is read-only")
    return removal


def _plan(repo: str, folder: Path, tag: str | None, revision: str | None) -> Removal:
    commits = snapshots(repo, folder)
    everything = set(_entries(folder))
    users_files = {entry for entry in everything if _is_users_file(entry, folder, commits)}
    downloaded = everything - users_files
    if users_files and not downloaded:
        raise Refused(f"{repo} is not downloaded: all that is left in {folder} is yours")

    chosen = commits if revision is None else [_commit_meant(repo, commits, revision)]
    if tag is not None:
        named = _of_one_gguf(repo, chosen, tag)
        if not named <= downloaded:
            raise Refused(f"{repo}:{tag} is not a download in {folder}, but a file of yours or behind a link of yours")
    elif revision is not None:
        named = _of_one_commit(folder, chosen[0], commits) & downloaded
    else:
        named = downloaded

    others = {entry for entry in everything - named if entry.is_relative_to(folder / "snapshots")}
    blobs = {blob for blob in map(_first_hop, named) if blob.parent == folder / "blobs"}
    entries = named | ((blobs & downloaded) - set(map(_first_hop, others)))
    whole = named == downloaded or not _holds_a_download(folder, everything - entries)
    if whole:
        entries = downloaded

    targets = {_target(entry) for entry in entries}
    outside = {target for target in targets if not target.is_relative_to(folder.parent) and target.exists()}
    kept = sorted(outside | users_files if whole else outside)
    return Removal(repo, folder, whole, frozenset(entries), _freed(folder, entries), kept)


def _holds_a_download(folder: Path, left: set[Path]) -> bool:
    """Whether the entries that a removal leaves are a reason to keep their repository."""
    files = {entry for entry in left if entry.is_relative_to(folder / "snapshots")}
    blobs = {entry for entry in left if entry.is_relative_to(folder / "blobs")}
    kept = (file for file in files if file.name not in _FETCHED_WITH_ANY and not is_mmproj(file.name))
    return any(kept) or bool(blobs - set(map(_first_hop, files)))


def _entries(path: Path) -> Iterator[Path]:
    """The files and links under a folder. A link to a folder is one entry."""
    if path.is_symlink() or not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        yield from _entries(child)


def _first_hop(entry: Path) -> Path:
    """The blob of a snapshot's entry, which may itself be a link."""
    return Path(os.path.normpath(entry.parent / entry.readlink())) if entry.is_symlink() else entry


def _target(entry: Path) -> Path:
    return Path(os.path.realpath(entry))  # unlike `resolve`, it bears a loop of links


def _is_users_file(entry: Path, folder: Path, commits: list[Snapshot]) -> bool:
    """Whether a file was put here by something other than a download, as a converter puts a GGUF beside its input."""
    if entry.is_symlink() or entry.name in _LITTER:
        return False
    for snapshot in commits:
        if entry.is_relative_to(snapshot.folder):
            name = entry.relative_to(snapshot.folder).as_posix()
            if snapshot.listing and name not in snapshot.listing:
                return True
            if not (folder / "blobs").exists():  # every download makes it, so this was kept by an earlier removal
                return True
            # A download is a link, unless links do not work here. An editor saves a file in the link's place.
            return any(other.is_symlink() for other in snapshot.folder.iterdir())
    return entry == folder or entry.relative_to(folder).parts[0] not in _CACHE_OWN


def _commit_meant(repo: str, commits: list[Snapshot], revision: str) -> Snapshot:
    for snapshot in commits:
        if revision in (snapshot.commit, *snapshot.refs):
            return snapshot
    raise Refused(f"{repo} is not downloaded at the revision {revision}; see `steelyard list`")


def _of_one_commit(folder: Path, snapshot: Snapshot, commits: list[Snapshot]) -> set[Path]:
    """A commit's entries and records, and the unfinished downloads that no other commit needs."""
    entries = {*_entries(snapshot.folder), *_entries(folder / ".no_exist" / snapshot.folder.name)}
    records = {folder / f"trees/{snapshot.commit}.json", *(folder / "refs" / ref for ref in snapshot.refs)}
    begun = {each: {path for file in each.listing for path in each.partial_files(file)} for each in commits}
    return entries | records | begun.pop(snapshot).difference(*begun.values())


def _of_one_gguf(repo: str, commits: list[Snapshot], tag: str) -> set[Path]:
    """A GGUF's entries in these snapshots, and its unfinished downloads."""
    entries: set[Path] = set()
    meant = set()
    for snapshot in commits:
        for files in files_meant(snapshot, tag):
            here = {snapshot.folder / file for file in files if os.path.lexists(snapshot.folder / file)}
            begun = {path for file in files for path in snapshot.partial_files(file)}
            if here or begun:
                meant.add(SPLIT.sub("", files[0]))
            entries |= here | begun
    if not meant:
        raise Refused(f"{repo}:{tag} is not downloaded; see `steelyard list`")
    if len(meant) > 1:
        raise BadUsage(f"{tag} may mean {' or '.join(sorted(meant))}; give the whole name, as {repo}:NAME")
    return entries


def _freed(folder: Path, entries: set[Path]) -> int:
    """The bytes that nothing else holds on to. Raises `Refused` where another repository would lose a file."""
    cache = folder.parent
    remaining = {entry for other in cache.glob("*--*") for entry in _entries(other)} - entries
    in_use = {_target(entry): entry for entry in remaining if entry.is_symlink()}
    files = {entry for entry in entries if not entry.is_symlink()}
    for file in files & in_use.keys():
        if not in_use[file].is_relative_to(folder):
            raise Refused(f"{in_use[file]} is a link to {file}; remove that model first")
    shared = {target for target in map(_target, entries) if target.is_relative_to(cache / "blobs") and target.exists()}
    statuses = [file.stat() for file in files | (shared - in_use.keys())]
    return sum(status.st_size for status in statuses if status.st_nlink == 1)
