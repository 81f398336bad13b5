"""Wyoming's events on one connection, with limits on their size and on a client that does not read."""

import asyncio
import contextlib
import socket

from wyoming.event import Event, Eventable, async_read_event, async_write_event

from workerpool.errors import InvalidRequest, TooLarge
from workerpool.options import MAX_TEXT_BYTES
from workerpool.session.service import Service

MAX_PART_BYTES = MAX_TEXT_BYTES + 2**16  # Of an event's line, data or payload.
SEND_BUFFER_BYTES = 2**16  # Left to itself the kernel buffers megabytes, and hides a client that has stopped reading.
HANG_UP_SECONDS = 0.5


class Reader(asyncio.StreamReader):
    """The library reads as many bytes as an event announces."""

    def __init__(self) -> None:
        super().__init__(limit=MAX_PART_BYTES)

    async def readexactly(self, n: int) -> bytes:
        if n > MAX_PART_BYTES:
            raise TooLarge("The event is over 1 MiB; split the text into parts.")
        return await super().readexactly(n)


class EventStream:
    def __init__(self, service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._service, self._reader, self._writer = service, reader, writer
        self._reading: asyncio.Task[Event | InvalidRequest | None] | None = None
        writer.transport.set_write_buffer_limits(0)
        with contextlib.suppress(OSError):  # The client is already gone.
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)

    async def receive(self, patience: float) -> Event | None:
        """None once the client has gone. After a TimeoutError, the next call goes on with the same event."""
        self._reading = self._reading or asyncio.create_task(self._read())
        async with asyncio.timeout(patience):
            event = await asyncio.shield(self._reading)
        self._reading = None
        if isinstance(event, InvalidRequest):
            raise event
        return event

    async def send(self, message: Eventable) -> None:
        try:
            async with asyncio.timeout(self._service.pool.settings.reader_timeout):
                await async_write_event(message.event(), self._writer)
        except TimeoutError:
            raise ConnectionResetError("The client has stopped reading.") from None
        self._service.sends += 1

    async def hang_up(self) -> None:
        """To close with input unread would reset the connection, and the client could lose our last event."""
        self._writer.write_eof()
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HANG_UP_SECONDS):
                while await self._reader.read(SEND_BUFFER_BYTES):
                    pass

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        self._writer.transport.abort()

    async def _read(self) -> Event | InvalidRequest | None:
        """An error is returned, since nobody may be waiting for it any more."""
        try:
            event = await async_read_event(self._reader)
        except TooLarge as error:
            return error
        except (OSError, asyncio.IncompleteReadError):
            return None
        except (AttributeError, KeyError, TypeError, RecursionError):  # The library takes the JSON's shape on trust.
            event = None
        if event is None and self._reader.at_eof():
            return None
        if event and isinstance(event.type, str) and isinstance(event.data, dict):
            return event
        # This also keeps web pages out: a browser's request starts with a line that is not JSON.
        return InvalidRequest("This port speaks Wyoming: send a line of JSON with a `type`, of at most 1 MiB.")
