"""What passes between the front and a rank: JSON objects on a connection of their own."""

import json
import os
import socket
import threading
from base64 import b64decode, b64encode
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from steelyard.backends.step import Draw, Drawn, Output, Scores, Slots, Span, Step

# A machine that vanishes closes nothing, so silence is probed: after 2 seconds, then each second, 5 times.
_PROBING = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 7000, "TCP_NODELAY": 1}


class Channel:
    """Any thread may send. Both directions raise `OSError` or `EOFError` once the other end is gone."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._sending = connection, threading.Lock()
        with socket.socket(fileno=os.dup(connection.fileno())) as own:
            if own.family != socket.AF_UNIX:
                own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in _PROBING.keys() & dir(socket):
                    own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBING[name])

    def send(self, **message: Any) -> None:
        with self._sending:
            self.connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> dict[str, Any]:
        return json.loads(self.connection.recv_bytes())


def written_step(step: Step) -> list[Any]:
    def draw(own: Draw) -> dict[str, Any]:
        listed = {
            "penalised": list(own.penalised),
            "penalties": list(own.penalties),
            "mask": own.mask and b64encode(own.mask).decode(),
        }
        bias = [(int(token), float(amount)) for token, amount in own.bias.items()]
        filters = {name: float(getattr(own, name)) for name in ("temperature", "top_p", "min_p", "repetition")}
        whole = {"top_k": int(own.top_k), "key": own.key, "scored": own.scored, "forced": own.forced}
        return listed | filters | whole | {"bias": bias}

    spans = [(each.tokens, each.start, each.pages, each.first_recent, each.recent, each.slots) for each in step.spans]
    return [step.number, spans, [(output.row, output.owner, draw(output.draw)) for output in step.outputs]]


def read_step(written: list[Any]) -> Step:
    def draw(own: dict[str, Any]) -> Draw:
        return replace(Draw(**own), bias=dict(own["bias"]), mask=own["mask"] and b64decode(own["mask"]))

    number, spans, outputs = written
    return Step(
        number,
        [
            Span(tokens, start, pages, None, first, recent, Slots(*slots))
            for tokens, start, pages, first, recent, slots in spans
        ],
        [Output(row, owner, draw(own)) for row, owner, own in outputs],
    )


def read_drawn(written: list[Any]) -> list[Drawn]:
    return [
        Drawn(token, step, owner, scores and Scores(scores[0], list(map(tuple, scores[1]))))
        for token, step, owner, scores in written
    ]
