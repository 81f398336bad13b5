"""The disk space that whole replies may take."""

import gc
import io

import pytest

from tests.http.stage import Stage, problem
from tests.pool.puppets import Puppets
from tests.support import until
from workerpool import QueueFull
from workerpool.errors import TooLarge
from workerpool.pool import State

EIGHT = {"n": 8, "response": "json"}
TWO_MINUTES = "Hi." + "[pause 30s]" * 4  # 5.8 MB


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Hi." + "[pause 30s]" * 1400, EIGHT),
        ("Hi." + "[pause 30s]" * 1400, {"speed": 0.25}),
        ("Hi." + "[pause 30s]" * 1400, {"speed": 0.9, "sample_rate": 48_000}),
        ("Some words. " * 8000, EIGHT),
    ],
    ids=["takes", "speed", "rate", "speech"],
)
def test_what_can_never_fit_is_refused_before_any_work(text, options):
    pool = Puppets()
    with pytest.raises(TooLarge, match="spool_quota"):
        pool.submit_takes(text, **options)
    assert (pool.workers[0].link, pool.dispatcher.spool.used) == ([], 0)


def test_max_seconds_and_streams_take_none_of_it_and_the_longest_request_fits():
    pool = Puppets()
    pool.submit_takes(max_seconds=43_200, **EIGHT)
    pool.submit("Hi." + "[pause 30s]" * 1400, speed=0.25, stream=True)
    assert pool.dispatcher.spool.used == 0
    assert pool.holder(pool.submit("Some words. " * 50_000))


@pytest.mark.parametrize("how", ["cancelled", "closed", "forgotten"])
def test_requests_share_it_until_their_files_are_gone(how):
    pool = Puppets(spool_quota="6MB")
    first = pool.submit(TWO_MINUTES)
    if how != "cancelled":
        pool.begin(first)
        pool.finish(first)
        first.save(io.BytesIO())
    with pytest.raises(QueueFull, match="spool"):
        pool.submit(TWO_MINUTES)
    assert pool.holder(pool.submit("A sentence needs no disk."))
    if how == "forgotten":
        pool.ended.clear()
        del first
        gc.collect()
    else:
        first.cancel() if how == "cancelled" else first.close()
    assert pool.holder(pool.submit(TWO_MINUTES))


def test_a_reply_that_is_longer_than_expected_overdraws_and_fails_only_past_the_whole_quota():
    pool = Puppets(spool_quota="10MB")
    other, growing = pool.submit(TWO_MINUTES), pool.submit(max_seconds=3600)
    held = pool.dispatcher.spool.used
    pool.begin(growing, seconds=50)
    assert (growing.error, pool.dispatcher.spool.used > 10**7) == (None, True)
    with pytest.raises(QueueFull):
        pool.submit(TWO_MINUTES)
    pool.begin(growing, seconds=70)
    pool.finish(other)
    assert (type(growing.error), other.state, pool.dispatcher.spool.used) == (TooLarge, State.DONE, held)


def test_over_http():
    with Stage(prompted=False, spool_quota="6MB") as stage:
        kept = []  # So that it is not the garbage collector that frees the first reply's share.
        stage.pool.observers.append(kept.append)
        assert problem(stage.tts(TWO_MINUTES * 2), 413)["code"] == "too_large"
        for _ in range(2):
            assert stage.tts(TWO_MINUTES).status == 200
            until(lambda: b"workerpool_spool_bytes 0.0" in stage.call("/metrics").body, seconds=30)
