"""The actor: it keeps one worker process on its node, and passes packets in and out."""

import queue
from typing import TypeVar

import ray

from workerpool.messages import Died, Start
from workerpool.pool.process import ProcessLink
from workerpool.pool.ray.shares import Resources, settle
from workerpool.wire import CommandCodec, encode

T = TypeVar("T")


class WorkerActor:
    """`send` and `receive` run side by side, each with one call at a time, which keeps the packets in order."""

    def __init__(self, packet: bytes, wanted: Resources) -> None:
        self._codec = CommandCodec()  # The far end of the front's link; the link to the worker has its own.
        start = self._codec.decode(packet)
        assert isinstance(start, Start)
        here = ray.get_runtime_context().get_node_id()
        self._node = next(node for node in ray.nodes() if node["NodeID"] == here)
        self._packets: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._link = ProcessLink(
            settle(start, wanted, self._node["Resources"]),
            lambda events: self._packets.put(encode(events)),
            self._report,
        )

    def address(self) -> str:
        return str(self._node["NodeManagerAddress"])

    def send(self, packets: list[bytes]) -> None:
        for packet in packets:
            self._link.send(self._codec.decode(packet))

    def receive(self) -> list[bytes]:
        return take_all(self._packets)

    def _report(self, death: Died) -> None:
        self._packets.put(encode([Died(f"on the Ray node {self.address()}, {death.reason}", death.killed)]))


def take_all(items: queue.SimpleQueue[T]) -> list[T]:
    """Wait for one item, and take those behind it too. The queue must have no other consumer."""
    return [items.get(), *(items.get() for _ in range(items.qsize()))]
