"""The KV cache's pages: how many requests hold each, and which are in the prefix cache."""

import hashlib
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from steelyard.spec.state import PAGE

_PAGE_BYTES = PAGE * struct.calcsize("i")


def root_digest(salt: bytes, long_rope: bool, adapter: int = 0) -> bytes:
    """The digest that a sequence's first page follows. It is hashed apart, so no salt can pose as a page's digest."""
    kind = b"long root" if long_rope else b"root"
    return hashlib.blake2b(salt, digest_size=16, person=kind, salt=bytes([adapter])).digest()


def prefix_digests(previous: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The hashes that name each full page of `tokens`, by its tokens and every token before them."""
    data = struct.pack(f"{len(tokens)}i", *tokens)
    empty = hashlib.blake2b(digest_size=16)  # copying one is quicker than making one
    digests = []
    for end in range(_PAGE_BYTES, len(data) + 1, _PAGE_BYTES):
        hasher = empty.copy()
        hasher.update(previous + data[end - _PAGE_BYTES : end])
        previous = hasher.digest()
        digests.append(previous)
    return digests


class PagePool:
    """Reference-counted pages, with a prefix cache that evicts the least recently used.

    A page enters the prefix cache when it is published, and is never written again. Once no request holds it, it is
    idle: it stays until its room is needed. Idle pages whose digests are kept go after all others.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.holders = Counter[int]()
        # Asked to stop keeping a page, when only kept ones are free. Its argument says whether it must.
        self.make_room: Callable[[bool], None] = lambda needed: None
        self._returned: list[int] = []
        self._untouched = 0  # pages from here on were never used, so on a host they are not yet resident
        self._idle = OrderedDict[int, None]()  # the longest idle first
        self._idle_kept: dict[int, None] = {}  # the idle pages that are not in `_idle`
        self._kept = Counter[bytes]()  # whether or not a page has that digest
        self._pages: dict[bytes, int] = {}
        # An entry is made only once its page is written, and goes before the page is handed out. So it is right at
        # every instant, and `reclaim` can derive the rest from it.
        self._digests: dict[int, bytes] = {}

    @property
    def idle(self) -> int:
        return len(self._idle) + len(self._idle_kept)

    @property
    def free(self) -> int:
        """Number of pages that `take` can give, idle ones included."""
        return len(self._returned) + self.capacity - self._untouched + self.idle

    @property
    def has_unkept_page(self) -> bool:
        """Whether `take` can give a page that is not kept."""
        return self.free > len(self._idle_kept)

    def can_spare(self) -> bool:
        """Whether there is a page for something that can be done without."""
        if not self.has_unkept_page:
            self.make_room(False)
        return self.has_unkept_page

    def take(self) -> int:
        if self._returned:
            page = self._returned.pop()
        elif self._untouched < self.capacity:
            page = self._untouched
            self._untouched += 1
        else:
            if not self._idle:
                self.make_room(True)
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._digests.pop(page)]
        self.holders[page] = 1
        return page

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def find_leading(self, digests: Iterable[bytes]) -> list[int]:
        """The pages that have these digests, up to the first that is not cached."""
        pages = []
        for digest in digests:
            page = self._pages.get(digest)
            if page is None:
                break
            pages.append(page)
        return pages

    def is_idle(self, digest: bytes) -> bool:
        return digest in self._pages and self._pages[digest] not in self.holders

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._idle_kept.pop(page, None)
        self.holders.update(pages)

    def keep(self, digests: Sequence[bytes]) -> None:
        """Evict no page with one of these digests, until `stop_keeping` has named it as often."""
        self._kept.update(digests)
        for digest in digests:
            page = self._pages.get(digest, -1)
            if page in self._idle:
                del self._idle[page]
                self._idle_kept[page] = None

    def stop_keeping(self, digests: Sequence[bytes]) -> None:
        for digest in digests:
            self._kept[digest] -= 1
            if not self._kept[digest]:
                del self._kept[digest]
                page = self._pages.get(digest, -1)
                if page in self._idle_kept:
                    del self._idle_kept[page]
                    self._idle[page] = None

    def publish(self, page: int, digest: bytes) -> None:
        """Put a full page in the prefix cache. It replaces an idle twin, which might be the next to be evicted."""
        if self.is_idle(digest):
            self.unpublish(digest)
        if digest not in self._pages:
            self._pages[digest] = page
            self._digests[page] = digest

    def unpublish(self, digest: bytes) -> None:
        """Take a page out of the prefix cache, if it is there. Its holders keep it."""
        page = self._pages.pop(digest, None)
        if page is None:
            return
        del self._digests[page]
        if page not in self.holders:
            del self._idle_among(digest)[page]
            self._returned.append(page)

    def give_back(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page, the last first, so that a prefix is evicted from its end."""
        for page in reversed(pages):
            holders = self.holders.pop(page)
            if holders > 1:
                self.holders[page] = holders - 1
            elif page in self._digests:
                self._idle_among(self._digests[page])[page] = None
            else:
                self._returned.append(page)

    def _idle_among(self, digest: bytes) -> dict[int, None]:
        return self._idle_kept if digest in self._kept else self._idle

    def forget(self) -> None:
        """Empty the prefix cache. No digest may be kept."""
        self._returned += reversed(self._idle)
        for known in (self._idle, self._pages, self._digests):
            known.clear()

    def reclaim(self) -> None:
        """Take every page back from its holders, even after a change that was cut short.

        Known prefixes stay, but none is kept until `keep` names it again.
        """
        self.holders.clear()
        self._kept.clear()
        self._idle_kept.clear()
        by_idleness = [*self._idle, *reversed(self._digests)]
        self._idle = OrderedDict((page, None) for page in by_idleness if page in self._digests)
        self._pages = {digest: page for page, digest in self._digests.items()}
        self._returned = [page for page in range(self._untouched) if page not in self._digests]
