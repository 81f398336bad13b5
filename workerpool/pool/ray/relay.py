"""The Ray driver for one worker process."""

import contextlib
import logging
import os
import queue
import signal
import textwrap
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import ray

from workerpool.messages import Died, Loading, Start
from workerpool.pool.ray.actor import WorkerActor, take_all
from workerpool.pool.ray.shares import demand
from workerpool.wire import decode_command, encode, read_packet, write_packet

log = logging.getLogger("workerpool")

CONNECT_SECONDS = 30  # Left to itself, Ray tries for minutes.
HEARTBEAT_SECONDS = 0.25


class Relay:
    def __init__(self) -> None:
        self._output, self._writing = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # What Ray prints must not corrupt the pipe.
        self._commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        logging.basicConfig(format="%(asctime)s %(levelname)s relay[%(process)d] %(message)s")
        log.setLevel(logging.INFO)

    def run(self) -> NoReturn:
        _leave_signals_to_the_front()
        threading.Thread(target=self._read_commands, daemon=True).start()
        start = decode_command(self._commands.get())
        assert isinstance(start, Start)
        self._connect(start)
        actor = self._place(start)
        threading.Thread(target=self._forward, args=(actor,), daemon=True).start()
        with self._failing_as("Ray lost it", killed=True):
            while True:
                for packet in ray.get(actor.receive.remote()):
                    self._write(packet)

    def _connect(self, start: Start) -> None:
        address, seconds = start.settings.ray, min(CONNECT_SECONDS, start.settings.worker_timeout)
        problem = f"cannot join the Ray cluster at {address}; check --ray, and that this machine is one of its nodes"
        with self._waiting("joining Ray", seconds, problem), self._failing_as(problem):
            ray.init(address, logging_level=logging.ERROR)
        _leave_signals_to_the_front()

    def _place(self, start: Start) -> Any:
        with self._failing_as("its Ray actor failed; install the same workerpool, Ray and Python on every node"):
            wanted = demand(start, ray.cluster_resources())
            needs = " and ".join(f"{amount:g} {name}" for name, amount in wanted.items())
            problem = f"no Ray node has {needs} free; add a node, or lower --workers or --ray_cpus"
            with self._waiting(f"waiting for a Ray node with {needs}", start.settings.worker_timeout, problem):
                actor = ray.remote(WorkerActor).options(
                    num_cpus=wanted["CPU"],
                    num_gpus=wanted.get("GPU"),
                    resources={name: wanted[name] for name in wanted.keys() - {"CPU", "GPU"}},
                    scheduling_strategy="SPREAD",
                    max_concurrency=2,
                    max_restarts=0,  # The supervisor must know of each death, so replacing is left to it.
                )
                handle: Any = actor.remote(encode(start), wanted)
                log.info("A %s worker is on the Ray node %s", start.role, ray.get(handle.address.remote()))
                return handle

    def _read_commands(self) -> None:
        try:
            with os.fdopen(0, "rb", closefd=False) as pipe:
                while (packet := read_packet(pipe)) is not None:
                    self._commands.put(packet)
        finally:
            os._exit(0)

    def _forward(self, actor: Any) -> None:
        with self._failing_as("Ray lost it", killed=True):
            while True:
                ray.get(actor.send.remote(take_all(self._commands)))

    def _write(self, packet: bytes) -> None:
        try:
            with self._writing:
                write_packet(self._output, packet)
        except BrokenPipeError:
            os._exit(0)

    def _end(self, death: Died) -> NoReturn:
        self._write(encode([death]))
        os._exit(1)

    @contextlib.contextmanager
    def _failing_as(self, problem: str, *, killed: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Ray's errors share no base, and end with their cause.
            cause = textwrap.shorten(str(error).strip().rpartition("\n")[2], 500) or type(error).__name__
            self._end(Died(f"{problem} ({cause})", killed))

    @contextlib.contextmanager
    def _waiting(self, stage: str, seconds: float, problem: str) -> Iterator[None]:
        """Send heartbeats as a loading worker would, and give up after `seconds`."""
        done, deadline = threading.Event(), time.monotonic() + seconds

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                if time.monotonic() > deadline:
                    self._end(Died(f"{problem} (waited {seconds:g} s)"))
                self._write(encode([Loading(stage)]))

        heartbeat = threading.Thread(target=beat, daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            done.set()
            heartbeat.join()


def _leave_signals_to_the_front() -> None:
    """The front decides when to stop, after draining."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
