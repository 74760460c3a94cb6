"""The host memory through which a step's table goes to the device, and its tokens come back.

A recorded copy has a fixed size and place, so a shader does these, by orders that the host writes for each step.
"""

import ctypes
from typing import Annotated

from steelyard.backends.abi import U32, Pointer, Struct
from steelyard.backends.gpu.structs import WordPtr
from steelyard.backends.step_table import WORD
from steelyard.backends.vulkan.launch import Launch, Params, Shape
from steelyard.backends.vulkan.session import Session

WORKGROUPS = 16  # for each order

CONSTANTS = {"WORKGROUPS": WORKGROUPS}

_ORDERS = 2
_THREADS = 256


class Order(Struct):
    to: WordPtr
    source: WordPtr
    words: U32


class TransferParams(Params):
    function = "transfer"
    orders: Annotated[int, Pointer("Order")]


class Lane:
    """Steps take turns at several, so that one is written or read while another's step runs."""

    def __init__(self, session: Session, nbytes: int, is_read: bool = False) -> None:
        """The host reads one that `is_read`, and otherwise writes it."""
        orders_bytes = _ORDERS * ctypes.sizeof(Order)
        allocation = session.device.allocate(orders_bytes + nbytes, on_host=True)
        allocation.array[:] = 0
        self._orders = (Order * _ORDERS).from_buffer(allocation.array.data)
        self.bytes = allocation.array[orders_bytes:]
        self.address = allocation.address + orders_bytes  # for the device
        self.ticket = 0  # of its last step

        launch = Launch(TransferParams(orders=allocation.address), lambda _: (WORKGROUPS, _ORDERS), _THREADS)
        session.load([launch])

        def record() -> None:
            session.bind(launch)(Shape(0))
            if is_read:
                session.show_to_host()

        self._replay = session.capture(record)

    def transfer(self, source: int, nbytes: int, to: int, also_to: int | None = None) -> None:
        """Queue a copy between addresses of the device's."""
        self._orders[0] = Order(to, source, nbytes // WORD)
        self._orders[1] = Order() if also_to is None else Order(also_to, source, nbytes // WORD)
        self._replay()
