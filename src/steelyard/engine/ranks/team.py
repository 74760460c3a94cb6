"""The ranks' processes, as the front sees them."""

import atexit
import secrets
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import Any

from steelyard.engine.ranks.launch import FRONT_VARIABLE, RANK_COMMAND, rank_environment
from steelyard.engine.ranks.messages import Channel
from steelyard.errors import RankLost
from steelyard.planner.site import Site


class Team:
    """Every rank answers every question. The first to die or to fail ends them all, and `lost` gets the cause."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.lost: Future[RankLost] = Future()
        self._channels: dict[int, Channel] = {}
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._changed = threading.Condition()
        self._question, self._answers = 0, dict[int, Any]()
        self._told: Callable[[Any], None] = lambda news: None
        self._end: str | None = None
        try:
            extra = {FRONT_VARIABLE: self._listen()} if site.launched else {}
            for rank in range(1 if site.launched else site.ranks):
                self._start(rank, extra)
            self.greetings = self._gathered()
        except BaseException:
            self.close()
            raise

    def _start(self, rank: int, extra: dict[str, str]) -> None:
        """In a session of its own, so that Ctrl-C reaches only the front. It exits when its channel closes."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._children[rank] = subprocess.Popen(
                [*RANK_COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=rank_environment(self.site.environment_of(rank) | extra),
                start_new_session=True,
            )
        self._adopt(rank, Channel(Connection(ours.detach())))

    def _listen(self) -> str:
        """For the ranks that `torchrun` started, until they are all here. They prove that they were given the key."""
        key = secrets.token_hex()
        listener = Listener(("", 0), backlog=self.site.ranks, authkey=key.encode())

        def accept() -> None:
            with listener:
                for _ in range(1, self.site.ranks):
                    channel = None
                    while not channel:
                        with suppress(AuthenticationError, EOFError, OSError):
                            arrived = Channel(listener.accept())
                            rank, channel = arrived.receive()["rank"], arrived
                    self._adopt(rank, channel)

        threading.Thread(target=accept, name="steelyard ranks", daemon=True).start()
        return f"{listener.address[1]} {key}"

    def _adopt(self, rank: int, channel: Channel) -> None:
        self._channels[rank] = channel
        threading.Thread(target=self._watch, args=(rank, channel), name=f"steelyard rank {rank}", daemon=True).start()

    def _watch(self, rank: int, channel: Channel) -> None:
        try:
            while "failure" not in (message := channel.receive()):
                if "news" in message:
                    self._told(message["news"])
                    continue
                with self._changed:
                    if message["question"] == self._question:  # else the front gave up on it, at Ctrl-C
                        self._answers[rank] = message["answer"]
                        self._changed.notify_all()
            self.close(f"rank {rank} failed: {message['failure']}")
        except (EOFError, OSError):
            self.close(f"rank {rank} {self._fate(rank)}")

    def _fate(self, rank: int) -> str:
        if rank not in self._children:
            return "died, or its machine cannot be reached"
        status = self._children[rank].wait()
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"

    def ask(self, call: str, told: Callable[[Any], None] = lambda news: None, **arguments: Any) -> list[Any]:
        """Each rank's answer. `told` gets whatever they report meanwhile, from other threads."""
        with self._changed:
            self._question, self._answers, self._told = self._question + 1, {}, told
        for channel in self._channels.values():
            with suppress(OSError):  # its watcher finds out why
                channel.send(question=self._question, call=call, arguments=arguments)
        return self._gathered()

    def _gathered(self) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._end is not None or len(self._answers) == self.site.ranks)
            if self._end is not None:
                raise RankLost(self._end or "the ranks have ended")
            return [self._answers[rank] for rank in range(self.site.ranks)]

    def release(self) -> None:
        """Free what was loaded. Ranks that `torchrun` started cannot be started again, so they stay for the next."""
        if self.site.launched:
            with suppress(RankLost):
                self.ask("unload")
        else:
            self.close()

    def close(self, cause: str = "") -> None:
        """No process of ours is left when this returns."""
        with self._changed:
            if self._end is not None:
                return
            self._end = cause and f"{cause}; the other ranks were stopped"
            for rank, channel in list(self._channels.items()):
                with suppress(OSError):
                    if rank not in self._children:
                        channel.send(farewell=cause)
            for child in self._children.values():
                child.kill()
            for child in self._children.values():
                child.wait()
            self._changed.notify_all()
        if cause:
            self.lost.set_result(RankLost(self._end))


@cache
def _launched_team(site: Site) -> Team:
    team = Team(site)
    atexit.register(team.close)
    return team


def team_of(ranks: int) -> Team:
    site = Site.among(ranks)
    return _launched_team(site) if site.launched else Team(site)
