"""One rank: it answers the front's questions, and exits as soon as the front is gone."""

import os
import queue
import signal
import sys
import threading
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from typing import Any, NoReturn

from steelyard.backends.backend import Backend
from steelyard.backends.step import Draw, Drawn, Output, Span, Step
from steelyard.checkpoint.join import join
from steelyard.engine.opening import open_backend
from steelyard.engine.ranks import link
from steelyard.engine.ranks.launch import FRONT_VARIABLE
from steelyard.engine.ranks.messages import Channel, read_step
from steelyard.errors import Refused
from steelyard.planner.devices import visible_gpus
from steelyard.planner.options import Options
from steelyard.planner.request import planner_for
from steelyard.planner.site import Site

_FIRST_CAUSE_S = 3  # that a broken link leaves the front, to hear from whichever rank broke it


class Member:
    """The front calls its public methods by name."""

    def __init__(self, site: Site, store: Any, tell: Callable[[Any], None]) -> None:
        self.site, self.tell, self._store = site, tell, store
        self._joins = 0
        self._backend: Backend | None = None

    @property
    def backend(self) -> Backend:
        assert self._backend
        return self._backend

    def admit(self, model: str, options: dict[str, Any], budget: int, tied: bool) -> dict[str, Any]:
        """On the front's machine the front has already measured the memory, before any rank took some."""
        self.options = Options(**options)
        if self.site.rank < self.site.local_ranks:
            self.options = replace(self.options, memory=budget, reserve=None)
        self.planner = planner_for(model, self.options)
        if (found := self.planner.model) and found.decoder.tied != tied:  # the heads differ outside the samples
            check, found = join(found.checkpoint, compare_all=True)
            self.planner = replace(self.planner, check=check, model=found)
        self.admission = self.planner.admit(self.options)
        if not self.admission.plan.admitted:
            raise Refused("\n".join(self.admission.plan.reasons))
        arena = self.admission.of_rank(self.site.rank).layout.nbytes
        return {"arena": arena, "stored": self.admission.plan.stored_bytes, "card": self.planner.device.uuid}

    def join(self, port: int | None, nccl: bool) -> None:
        self._joins += 1
        self._store = self._store or link.local_store(port or 0)
        one_machine = self.site.local_ranks == self.site.ranks
        where = self._store, str(self._joins), self.options.topology, self.site.rank, nccl, one_machine
        if card := self.planner.device.uuid:
            # CUDA reads the list once, at its first use, and a back end takes the first card. NCCL wants the rest.
            listed = ",".join(visible_gpus())
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(sorted(visible_gpus(), key=card.__ne__))
            link.torch.cuda.init()
            os.environ["CUDA_VISIBLE_DEVICES"] = listed
        self.link = link.TorchLink(*where)

    def load(self) -> int:
        """Returns how many bytes it read."""
        counts = []

        def progress(nbytes: int) -> None:
            counts.append(nbytes)
            self.tell(nbytes)

        self.open(progress)
        return sum(counts)

    def open(self, progress: Callable[[int], None] = lambda nbytes: None) -> None:
        self._backend = open_backend(self.planner, self.admission, self.site.rank, progress)
        self._backend.link = self.link
        # A link loads code and allocates at its first use, which must not be a user's.
        outputs = [Output(0, 0, Draw())] * min(2, self._backend.program.limits.outputs)
        self.run(Step(0, [Span([0], 0, [0], recent=[0])], outputs))

    def run(self, step: Step) -> list[Drawn]:
        return self.backend.run(step if self.backend.program.vocabulary else replace(step, outputs=[]))

    def step(self, written: list[Any]) -> list[Drawn]:
        return self.run(read_step(written))

    def read(self, result: int, rows: int) -> str | None:
        if self.site.rank < self.site.ranks - 1:
            return None
        return b64encode(self.backend.read(self.backend.program.trace.results[result], rows).tobytes()).decode()

    def make_resident(self) -> None:
        self.backend.make_resident()

    def unload(self) -> None:
        if self._backend:
            self._backend.close()
            self._backend = None


def _leave(site: Site, cause: str, heard: bool) -> NoReturn:
    """At once, whatever the main thread is waiting for. On the front's machine, the front gives the cause."""
    if cause and (site.rank >= site.local_ranks or not heard):
        print(f"steelyard: rank {site.rank} is ending: {cause}", file=sys.stderr, flush=True)
    os._exit(1 if cause else 0)


def _hear(channel: Channel, site: Site, questions: "queue.SimpleQueue[dict[str, Any]]") -> None:
    with suppress(EOFError, OSError):
        while "farewell" not in (message := channel.receive()):
            questions.put(message)
        _leave(site, message["farewell"], heard=True)
    _leave(site, "the first process is gone" if site.launched and site.rank else "", heard=False)


def _find_front(site: Site, store: Any) -> Channel:
    port, key = store.get("front").decode().split()
    channel = Channel(Client((os.environ["MASTER_ADDR"], int(port)), authkey=key.encode()))
    channel.send(rank=site.rank)
    return channel


def serve_front(kind: type[Member], descriptor: int | None) -> NoReturn:
    """`descriptor` is the channel to a front that started this process itself."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the libraries chatter there
    site, questions = Site.among(int(os.environ["WORLD_SIZE"])), queue.SimpleQueue[dict[str, Any]]()
    store, port, prefix = None, None, f"steelyard/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    if descriptor is None:
        try:
            channel = _find_front(site, store := link.launcher_store(prefix))
        except (RuntimeError, OSError, EOFError):
            _leave(site, "the first process ended, or cannot be reached; its own message says which", heard=False)
    else:
        channel = Channel(Connection(descriptor))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if site.launched:  # which signals every process, while the front may still be finishing its replies
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_hear, args=(channel, site, questions), daemon=True).start()
    try:
        if site.rank == 0 and site.launched:
            (store := link.launcher_store(prefix)).set("front", os.environ[FRONT_VARIABLE])
        elif site.rank == 0:
            store, port = link.host_store()
        member = kind(site, store, lambda news: channel.send(news=news))
        channel.send(question=0, answer=port)
        while asked := questions.get():
            channel.send(question=asked["question"], answer=getattr(member, asked["call"])(**asked["arguments"]))
    except Exception as error:
        if isinstance(error, link.LinkBroken):
            time.sleep(_FIRST_CAUSE_S)
        with suppress(OSError):
            channel.send(failure=str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}")
    while True:
        signal.pause()
