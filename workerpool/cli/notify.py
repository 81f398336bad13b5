"""systemd's notify protocol: one datagram a message."""

import contextlib
import os
import socket


class Notifier:
    """It takes its variables out of the environment, so that no worker can speak for the service."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        limit, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", "")
        watched = limit.isdecimal() and pid in ("", str(os.getpid()))
        self.watchdog_seconds = int(limit) / 1e6 if watched else None

    def send(self, **fields: object) -> None:
        if not self._address:
            return
        message = "\n".join(f"{name}={' '.join(str(value).splitlines())}" for name, value in fields.items())
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(message.encode(errors="replace"), self._address)
