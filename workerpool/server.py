"""The Python API: the same queue and workers as the daemon, without HTTP."""

import asyncio
import contextlib
import functools
import io
import os
import threading
import weakref
from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any, Self

from workerpool.errors import InvalidRequest, SetupError, TTSError, Unavailable
from workerpool.options import Options
from workerpool.pool import Pool, Request, State
from workerpool.pool.streams import encoded, encoded_async
from workerpool.settings import Settings

_DEFAULT = Settings()
# The flags that TTSServer's own arguments stand for.
_RENAMED = {"workers": "num_workers", "model": "model_path", "voice": "voice_path", "no_compile": "compile_model"}


class TTSRequest:
    """A request for a whole file. `result_event` is set when it ends, however it ends."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._encoding = threading.Lock()
        self._file: tuple[bytes, float] | None = None
        self.text = request.prepared.options.text
        self.request_id = request.request_id
        self.seed = request.seed
        self.result_event = request.ended

    @property
    def audio(self) -> bytes | None:
        """A WAV file, unless another format was asked for. None until the request is done, and if it failed."""
        return self._encoded()[0] if self._request.state is State.DONE else None

    @property
    def audio_duration_s(self) -> float | None:
        return self._encoded()[1] if self._request.state is State.DONE else None

    @property
    def finish_reason(self) -> str | None:
        """`stop`, or `length` if it ended at `max_seconds`, or at a random model's limit."""
        return self._request.finish_reason if self._request.state is State.DONE else None

    @property
    def ttfb_ms(self) -> int | None:
        return self._request.ttfb_ms

    @property
    def gen_time_s(self) -> float | None:
        return self._request.gen_time

    @property
    def error(self) -> str | None:
        return self._request.error.message if self._request.error else None

    def result(self, timeout: float | None = None) -> bytes:
        """Wait for the audio. Raises the request's error, or TimeoutError, after which the request goes on."""
        if not self.result_event.wait(timeout):
            raise TimeoutError(f"Request {self.request_id} is not done after {timeout:g} s.")
        if self._request.error:
            raise self._request.error
        return self._encoded()[0]

    def __await__(self) -> Generator[Any, None, bytes]:
        """Like `result`, without blocking the event loop. Cancelling the task that awaits it cancels the request."""
        return self._result().__await__()

    def cancel(self) -> None:
        self._request.cancel()

    async def _result(self) -> bytes:
        try:
            await self._request.wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return await asyncio.to_thread(self.result)

    def _encoded(self) -> tuple[bytes, float]:
        with self._encoding:
            if self._file is None:
                file = io.BytesIO()
                seconds = self._request.save(file)
                self._file = file.getvalue(), seconds
                self._request.close()
            return self._file


class TTSStream:
    """Audio as it is made, for one `for` or `async for`. Leaving the loop early cancels the request."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._cancelled = False
        self._abandon = functools.partial(_cancel_soon, request)
        weakref.finalize(self, self._abandon).atexit = False

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            for chunk in encoded(self._request):
                if self._cancelled:
                    return
                if chunk:
                    yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for chunk in encoded_async(self._request, asyncio.to_thread):
                if self._cancelled:
                    return
                if chunk:
                    yield chunk

    def cancel(self) -> None:
        """End the loop, without an error and without the audio that is made but not yet read."""
        self._cancelled = True
        self._request.cancel()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except TTSError:
            if not self._cancelled:
                raise
        finally:
            self._abandon()


def _cancel_soon(request: Request) -> None:
    """Only set a flag for the pool's next tick: the garbage collector may call this under the pool's lock."""
    request.cancel_wanted = True


class TTSServer:
    """Starts workers and queues requests for them. Every method is safe from any thread."""

    def __init__(
        self,
        num_workers: int | None = _DEFAULT.workers,
        batch_per_worker: int | None = _DEFAULT.batch_per_worker,
        ddpm_steps: int | None = _DEFAULT.ddpm_steps,
        cfg_scale: float | None = _DEFAULT.cfg_scale,
        model_path: str | os.PathLike[str] = _DEFAULT.model,
        voice_path: str | os.PathLike[str] | None = _DEFAULT.voice,
        compile_model: bool = True,
        **flags: Any,
    ) -> None:
        for flag in flags.keys() & _RENAMED:
            raise SetupError(f"TTSServer has no argument {flag}; use {_RENAMED[flag]}", param=flag)
        # No limit, since a caller may read its streams one after another. A stream that is garbage is cancelled.
        flags.setdefault("reader_timeout", 1e9)
        self._settings = Settings.checked(
            workers=num_workers,
            batch_per_worker=batch_per_worker,
            ddpm_steps=ddpm_steps,
            cfg_scale=cfg_scale,
            model=model_path,
            voice=voice_path,
            no_compile=not compile_model,
            **flags,
        )
        self._pool: Pool | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Return when every worker is warm, or raise SetupError."""
        self._wait_until_warm(self._launch())

    def stop(self) -> None:
        """End the workers at once. Unfinished requests end with an error."""
        if pool := self._pool:
            self._stop(pool)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        launching = asyncio.get_running_loop().run_in_executor(None, self._launch)
        try:
            await asyncio.to_thread(self._wait_until_warm, await asyncio.shield(launching))
        except asyncio.CancelledError:  # A thread cannot be cancelled, so stop what it has started.
            await asyncio.to_thread(self._stop, await launching)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.stop)

    def submit(self, text: str, **options: Any) -> TTSRequest:
        """Queue a request, with the options of POST /tts. Bad input and a full queue raise here."""
        return TTSRequest(self._submit({**options, "text": text}, stream=False))

    def stream(self, text: str, **options: Any) -> TTSStream:
        """Like `submit`, but yields 16-bit PCM, or another `format`, as it is made."""
        return TTSStream(self._submit({"format": "pcm", **options, "text": text}, stream=True))

    def _launch(self) -> Pool:
        with self._lock:
            if self._pool is None:
                self._pool = Pool(self._settings)
                self._pool.start()
            return self._pool

    def _wait_until_warm(self, pool: Pool) -> None:
        try:
            if not pool.wait_ready():
                raise SetupError("The server was stopped before its workers were warm.")
        except BaseException:
            self._stop(pool)
            raise

    def _stop(self, pool: Pool) -> None:
        with self._lock:
            if self._pool is pool:  # Another thread may have started the next one.
                self._pool = None
        pool.stop()

    def _submit(self, options: dict[str, Any], *, stream: bool) -> Request:
        if (pool := self._pool) is None:
            raise Unavailable("The server is not running. Call start(), or use it in a `with` block.")
        if pool.failure:
            raise Unavailable(f"The server has stopped. {pool.failure.message}")
        for name, fixed in {"stream": stream, "n": 1, "response": "audio"}.items():
            if options.setdefault(name, fixed) != fixed:
                raise InvalidRequest(f"{name} is for HTTP. Here, call submit() or stream() for each take.", param=name)
        prepared = pool.prepare(Options.checked(options, pool.library.names))
        return pool.submit(prepared, patient=self._settings.queue_timeout is None)[0]
