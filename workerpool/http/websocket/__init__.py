"""WebSockets: `socket` is what every protocol shares, and `speech` is our own protocol."""

from workerpool.http.websocket.speech import routes

__all__ = ["routes"]
