"""systemd's notify protocol: one datagram a message."""

import logging
import os
import socket

log = logging.getLogger("workerpool")

PATIENCE_SECONDS = 5
SAID_ONCE = {"READY", "STOPPING"}  # No later message makes up for these, so they wait for room in systemd's queue.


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
        vital = not SAID_ONCE.isdisjoint(fields)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(PATIENCE_SECONDS if vital else 0)
                sender.connect(self._address)  # Unconnected, it always polls as writable, and the wait would spin.
                sender.send(message.encode(errors="replace"))
        except OSError as error:
            if vital:
                log.warning("systemd did not get %r (%s)", message, error)
