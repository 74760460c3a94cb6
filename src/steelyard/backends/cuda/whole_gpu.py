"""Turns on a GPU, for the models of one process whose kernels need all of their blocks running at once.

Two such kernels on two streams could each take some of the SMs, and wait for the rest for ever. A cooperative launch
would rule that out, but costs 0.5 to 2 µs a layer, even where there is only one model.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from steelyard.backends.cuda.driver import Session

_lock = threading.RLock()  # a collection may close a model in the middle of another's turn
_last: dict[str, Session] = {}  # by GPU, the open session that had the last turn


class WholeGpu:
    def __init__(self, session: Session, cleanup: ExitStack) -> None:
        self._session = session
        self._others_done = session.event()
        cleanup.callback(self._leave)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """What is launched inside starts after all that other sessions launched in their turns."""
        session = self._session
        with _lock:
            last = _last.get(session.uuid, session)
            if last is not session:
                last.record(self._others_done)
                session.follow(self._others_done)
            _last[session.uuid] = session
            yield

    def _leave(self) -> None:
        session = self._session
        with _lock:
            if _last.get(session.uuid) is session:
                del _last[session.uuid]
                with suppress(RuntimeError):  # a GPU that has failed must be closed too
                    session.wait()
