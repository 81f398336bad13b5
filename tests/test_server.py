"""The Python API, on a real worker."""

import asyncio
import gc
import inspect
import io
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import psutil
import pytest

import workerpool
from tests.http.stage import Stage
from tests.support import READBACK, TONES, heard, until
from tools.readback import Run, read
from workerpool import Cancelled, InvalidRequest, SetupError, TTSError, TTSServer, Unavailable

LONG = "It goes on. [pause 10ms]" * 2000


def idle(server):
    health = server._pool.health()
    return health.active == health.queue_size == 0


@pytest.fixture(scope="module")
def running(tones):
    with TTSServer(1, 8, 2, 1.3, READBACK, tones / "b.wav", False, voices=tones) as server:
        yield server


@pytest.fixture
def server(running):
    """Each test must leave nothing running, and LONG would run for minutes."""
    yield running
    until(lambda: idle(running), seconds=10)


def pcm_of(wav):
    with wave.open(io.BytesIO(wav)) as file:
        return file.readframes(file.getnframes())


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_surface(server):
    """Each of these is a promise. Whatever is added here belongs in docs/python.md too."""
    errors = {"Cancelled", "EngineError", "InvalidRequest", "QueueFull", "SetupError", "Unavailable"}
    assert (
        public(workerpool) == set(workerpool.__all__) == {"TTSServer", "TTSRequest", "TTSStream", "TTSError", *errors}
    )
    for error in (getattr(workerpool, name) for name in errors):
        assert error.__bases__ == (TTSError,)
        assert public(error("")) - public(Exception) == {"message", "param", "type", "code", "status", "retryable"}
    assert list(inspect.signature(TTSServer).parameters) == [
        *("num_workers", "batch_per_worker", "ddpm_steps", "cfg_scale", "model_path", "voice_path", "compile_model"),
        "flags",
    ]
    assert public(server) == {"start", "stop", "submit", "stream"}
    request, stream = server.submit("Hi."), server.stream("Hi.")
    assert (type(request), type(stream)) == (workerpool.TTSRequest, workerpool.TTSStream)
    assert public(stream) == {"cancel"}
    assert public(request) == {
        *("text", "request_id", "seed", "result_event", "result", "cancel", "error", "finish_reason"),
        *("audio", "audio_duration_s", "ttfb_ms", "gen_time_s"),
    }


def test_a_request_and_its_figures(server):
    request = server.submit("Hello there.", seed=7)
    assert request.result_event.wait(120)
    assert heard(request.audio) == [("b", request.text)]
    assert request.result(0) == request.audio
    assert (request.error, request.finish_reason, request.seed) == (None, "stop", 7)
    assert request.audio_duration_s == pytest.approx(len(" Hello there.") / 7.5)
    assert isinstance(request.ttfb_ms, int)
    assert request.gen_time_s > 0
    request.cancel()
    assert request.error is None


def test_options_reach_the_audio(server):
    request = server.submit("Cut short.", voice="c", format="flac", max_seconds=0.54)
    assert request.result(120).startswith(b"fLaC")
    assert (heard(request.audio), request.finish_reason) == ([("c", "Cut")], "length")


def test_a_timeout_leaves_the_request_running_and_cancel_ends_it(server):
    request = server.submit(LONG)
    with pytest.raises(TimeoutError):
        request.result(0.01)
    assert (request.result_event.is_set(), request.audio, request.error) == (False, None, None)
    request.cancel()
    assert (request.result_event.is_set(), request.audio) == (True, None)
    with pytest.raises(Cancelled, match=request.error):
        request.result()


def test_any_thread_may_submit_and_each_gets_its_own(server):
    asked = [("abcd"[number % 4], f"No {number}.") for number in range(24)]
    with ThreadPoolExecutor(12) as threads:
        requests = list(threads.map(lambda pair: server.submit(pair[1], voice=pair[0]), asked))
        assert list(threads.map(lambda request: heard(request.result(120))[0], requests)) == asked
    assert len({request.request_id for request in requests}) == len(asked)


@pytest.mark.parametrize(("flags", "expires"), [({}, False), ({"queue_timeout": 60}, True)])
def test_nothing_expires_while_work_goes_on_unless_the_caller_sets_a_timeout(flags, expires):
    server = TTSServer(batch_per_worker=1, **flags)
    with Stage(**msgspec.structs.asdict(server._settings)) as stage:
        server._pool, dispatcher = stage.pool, stage.pool._dispatcher
        unread = server.stream("Later.")
        stage.begin(stage.job(), frames=300)
        until(lambda: unread._request.paused_since)
        server.submit("First.")
        stage.begin(stage.job())
        until(lambda: stage.pool.health().active == 2)
        queued = server.submit("Second.")
        with stage.pool._lock:
            dispatcher.progress_at += 3600
            dispatcher.tick(dispatcher.progress_at)
        assert (queued.result_event.is_set(), unread._request.error) == (expires, None)


def test_a_result_that_is_read_leaves_the_spool(server):
    request = server.submit("Hi. [pause 30s]")
    assert request.result_event.wait(120)
    assert server._pool._spool_used() > 0
    assert len(request.result()) > 30 * 48_000
    assert server._pool._spool_used() == 0


def test_both_kinds_of_loop_give_the_whole_files_samples(server):
    async def listen(**options):
        return b"".join([chunk async for chunk in server.stream("The same.", **options)])

    whole = pcm_of(server.submit("The same.").result(120))
    assert b"".join(server.stream("The same.")) == whole
    assert asyncio.run(listen()) == whole
    assert heard(asyncio.run(listen(format="mp3"))) == [("b", "The same.")]


def test_leaving_a_loop_or_dropping_a_stream_cancels_it(server):
    async def interrupt():
        async for _ in kept[1]:
            break

    kept = [server.stream(LONG), server.stream(LONG)]
    for _ in kept[0]:
        break
    asyncio.run(interrupt())
    server.stream(LONG)
    gc.collect()
    until(lambda: idle(server), seconds=10)
    with pytest.raises(Cancelled):
        list(kept[0])


@pytest.mark.parametrize("finished", [False, True])
def test_cancel_ends_a_streams_loop_with_nothing_more(server, finished):
    stream, chunks = server.stream("More than a second." if finished else LONG), 0
    until(lambda: idle(server) or not finished)
    for _ in stream:
        stream.cancel()
        chunks += 1
    assert chunks == 1


@pytest.mark.parametrize(
    ("text", "options", "hint"),
    [(" ", {}, "text"), (None, {}, "text"), ("Hi.", {"sede": 1}, "seed"), ("Hi.", {"n": 2}, "submit")],
)
def test_bad_input_raises_at_once(server, text, options, hint):
    for method in server.submit, server.stream:
        with pytest.raises(InvalidRequest, match=hint):
            method(text, **options)


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ({"max_queue": -1}, "max_queue"),
        ({"max_queue": 2**64}, "max_queue"),
        ({"num_workers": 10**6}, "workers"),
        ({"spool_quota": "plenty"}, "spool_quota"),
        ({"memory_per_worker": "9" * 400 + "GiB"}, "memory_per_worker"),
        ({"model_path": "caf\udce9"}, "UTF-8"),
        ({"num_workers": 2, "workers": 1}, "use num_workers"),
        ({"port": 1}, "Unknown option 'port'; the options are .*max_queue"),
        ({"model": "piper"}, "use model_path"),
    ],
)
def test_bad_settings(flags, hint):
    with pytest.raises(SetupError, match=hint):
        TTSServer(**flags)


def test_a_start_that_another_thread_stops_does_not_pass_for_success(monkeypatch):
    monkeypatch.setattr("workerpool.pool.Pool.start", lambda _: None)  # So that it loads for ever.
    server = TTSServer()
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(server.start)
        until(lambda: server._pool)
        server.stop()
        with pytest.raises(SetupError, match="stopped"):
            starting.result()


def test_workers_that_cannot_start(tmp_path):
    server = TTSServer(model_path=tmp_path)
    with pytest.raises(SetupError, match="cannot start"):
        server.start()
    with pytest.raises(Unavailable, match="start"):
        server.submit("Hi.")


def test_a_worker_outlives_the_thread_that_started_it_and_stop_ends_everything():
    server = TTSServer(model_path=READBACK, compile_model=False)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(server.start).result()
        assert heard(server.submit("Hi.").result(120))[0][1] == "Hi."
        [state] = server._pool.health().worker_states
        assert state.restarts == 0
        request, stream = server.submit(LONG), server.stream(LONG)
    finally:
        server.stop()
    assert not psutil.pid_exists(state.pid)
    for wait in request.result, lambda: list(stream):
        with pytest.raises(TTSError, match="stopped"):
            wait()
    server.stop()


def test_a_script_with_no_main_guard_that_forgets_to_stop(tmp_path):
    (tmp_path / "msgspec.py").write_text("raise SystemExit('the worker imported from its working folder')")
    (tmp_path / "app").mkdir()
    (script := tmp_path / "app" / "hello.py").write_text(
        "import sys\n"
        "from workerpool import TTSServer\n"
        "print('once')\n"
        f"server = TTSServer(num_workers=1, model_path={str(READBACK)!r}, compile_model=False)\n"
        "server.start()\n"
        "open('hello.wav', 'wb').write(server.submit('Hello.').result())\n"
        "assert 'torch' not in sys.modules\n"
    )
    # The worker shares these pipes, so this returns only when it is gone too.
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "once\n", "")
    assert heard((tmp_path / "hello.wav").read_bytes())[0][1] == "Hello."


def test_requests_can_be_awaited_and_raise_their_errors(server):
    async def main():
        files = await asyncio.gather(server.submit("One."), server.submit("Two."))
        (cancelled := server.submit(LONG)).cancel()
        with pytest.raises(Cancelled):
            await cancelled
        return files

    assert [heard(file) for file in asyncio.run(main())] == [[("b", "One.")], [("b", "Two.")]]


def test_cancelling_the_task_that_awaits_a_request_cancels_the_request(server):
    request = server.submit(LONG)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(request, 0.01))
    with pytest.raises(Cancelled):
        request.result(timeout=0)


@pytest.mark.parametrize("cancelled", [False, True])
def test_async_with_leaves_the_loop_free_and_no_worker_behind(cancelled):
    server, before = TTSServer(1, 2, 2, model_path=READBACK, compile_model=False), set(psutil.Process().children())

    async def speak():
        async with server:
            return await server.submit("Hi.")

    async def main():
        task = asyncio.create_task(speak())
        await asyncio.to_thread(until, lambda: server._pool)
        assert not task.done()
        if cancelled:
            task.cancel()
        await asyncio.wait([task])
        return task

    task = asyncio.run(main())
    assert task.cancelled() if cancelled else [text for _, text in heard(task.result())] == ["Hi."]
    assert (server._pool, set(psutil.Process().children()) - before) == (None, set())


def test_streams_that_nobody_reads_give_up_their_slots_and_lose_no_word(tones, monkeypatch):
    monkeypatch.setattr("workerpool.pool.dispatcher.PAUSE_AT", 2)
    monkeypatch.setattr("workerpool.pool.dispatcher.RESUME_AT", 1)
    texts = [f"Stream {number} goes on. " + "On and on and on it goes. " * 2 + "The end." for number in range(3)]
    with TTSServer(1, 1, 1, model_path=READBACK, compile_model=False, voices=tones) as server:
        unread = [server.stream(text, voice=voice) for text, voice in zip(texts, "abc", strict=True)]
        until(lambda: all(stream._request.paused_since or stream._request.ended.is_set() for stream in unread))
        assert heard(server.submit("Hello.", voice="d").result()) == [("d", "Hello.")]
        said = [read(np.frombuffer(b"".join(stream), "<i2") / 32768) for stream in unread]
    assert said == [[Run(text, TONES[voice])] for text, voice in zip(texts, "abc", strict=True)]
