"""Accepts Wyoming's connections, and ends each with an error event if it did not end well."""

import asyncio
import contextlib

from wyoming.error import Error

from workerpool.errors import Unavailable
from workerpool.keys import Account
from workerpool.session.service import Call, Service, explain
from workerpool.wyoming.events import EventStream, Reader
from workerpool.wyoming.speech import Speech


class Wyoming:
    def __init__(self, service: Service, account: Account, *, patience: float, max_connections: int) -> None:
        self._service, self._account = service, account
        self._patience, self._max_connections = patience, max_connections
        self._connections = set[asyncio.Task[None]]()

    def connection(self) -> asyncio.BaseProtocol:
        """The protocol factory for `loop.create_server`."""
        return asyncio.StreamReaderProtocol(Reader(), self._accept)

    async def close(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        surplus = len(self._connections) >= self._max_connections
        task = asyncio.create_task(self._serve(EventStream(self._service, reader, writer), surplus=surplus))
        self._connections.add(task)
        task.add_done_callback(self._connections.remove)

    async def _serve(self, events: EventStream, *, surplus: bool) -> None:
        call = Call(account=self._account)
        speech = Speech(self._service, call, events, self._patience)
        with contextlib.suppress(OSError), contextlib.closing(events), self._service.working():
            try:
                if surplus:
                    raise Unavailable(
                        f"The server has its {self._max_connections} connections open. Try again shortly."
                    )
                await speech.run()
            except ConnectionError:
                raise
            except Exception as raised:
                error = explain(raised, call.id)
                speech.count(error)
                # Home Assistant ignores the event, and learns of the failure only when the connection closes.
                await events.send(Error(error.message.encode(errors="replace").decode(), error.code))
                await events.hang_up()
