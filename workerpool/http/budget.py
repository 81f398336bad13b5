"""One bound on the memory of all request bodies and WebSocket messages that are being read or checked."""

from workerpool.errors import QueueFull

TOTAL_BYTES = 128 * 2**20
UPLOAD_BYTES = 96 * 2**20  # Uploads leave the rest to long texts.
FREE_BYTES = 2**16  # A smaller body is never refused; --max_connections bounds those.


class BodyBudget:
    def __init__(self) -> None:
        self.total = 0
        self._sizes: dict[str, int] = {}

    def hold(self, request_id: str, size: int, *, upload: bool = False) -> None:
        """Raise this request's share to `size` bytes, or refuse."""
        more = size - self._sizes.get(request_id, 0)
        if size <= FREE_BYTES or more <= 0:
            return
        if self.total + more > (UPLOAD_BYTES if upload else TOTAL_BYTES):
            raise QueueFull("Too many large bodies are being received. Try again shortly.")
        self._sizes[request_id] = size
        self.total += more

    def release(self, request_id: str) -> None:
        self.total -= self._sizes.pop(request_id, 0)
