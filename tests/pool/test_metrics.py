import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.http.stage import Stage, ask
from tests.support import until
from workerpool.options import Options


def families(daemon):
    return list(text_string_to_metric_families(daemon.call("/metrics").body.decode()))


def scrape(daemon):
    samples = (sample for family in families(daemon) for sample in family.samples)
    return {":".join([s.name.removeprefix("workerpool_"), *s.labels.values()]): s.value for s in samples}


def test_requests_move_the_metrics_and_are_logged_once_without_their_text(daemon):
    until(lambda: scrape(daemon)["held_requests:0"] == scrape(daemon)["kv_used_positions:0"] == 0)
    before = scrape(daemon)
    replies = [daemon.tts("Private."), daemon.tts("Private."), daemon.tts("Private.", voice="nobody")]
    stream = ask(daemon, text="Private. " * 500, stream=True).getresponse()
    during = scrape(daemon)
    assert during["held_requests:0"] == 1
    assert 0 < during["kv_used_positions:0"] <= during["kv_total_positions:0"]
    stream.close()
    until(lambda: scrape(daemon)["kv_used_positions:0"] == 0)

    moved = {name: value - before.get(name, 0) for name, value in scrape(daemon).items()}
    outcomes = {name: moved[f"requests_total:{name}"] for name in ("done", "cancelled", "failed", "invalid_request")}
    assert outcomes == {"done": 2, "cancelled": 1, "failed": 0, "invalid_request": 1}
    assert moved["queue_wait_seconds_count"] == moved["first_audio_seconds_count"] == 3
    assert 0 < moved["queue_wait_seconds_sum"] < moved["first_audio_seconds_sum"]
    assert moved["real_time_factor_count"] == 2
    assert moved["frame_seconds_count"] == moved["batch_size_count"] == moved["batch_size_sum"] > 2 * len(" Private.")
    assert moved["voice_cache_total:hit"] >= 2
    for reply in *replies, stream:
        assert daemon.log.count(f"request={reply.headers['X-Request-Id']} ") == 1
    assert "Private" not in daemon.log


def test_counters_exist_before_anything_has_happened():
    with Stage(warm=False) as stage:
        figures = scrape(stage)
    outcomes = "done", "failed", "cancelled", "queue_full", "unavailable", "too_large", "internal_error", "not_found"
    names = "voice_cache_total:hit", "voice_cache_total:miss", "restarts_total:0", "retakes_total"
    assert {figures[name] for name in (*names, *(f"requests_total:{outcome}" for outcome in outcomes))} == {0}


def test_the_manual_lists_every_metric(daemon):
    manual = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    served = {family.name for family in families(daemon) if re.fullmatch(r"workerpool_.*(?<!_created)", family.name)}
    assert {name.removesuffix("_total") for name in re.findall(r"\| `(workerpool_\w+)", manual)} == served


@pytest.mark.parametrize("stream", [False, True])
def test_an_ending_is_recorded_before_its_caller_can_learn_of_it(stream):
    with Stage(prompted=False) as stage:
        known_early = []
        stage.pool.observers.append(lambda request: known_early.append(request.ended.is_set()))
        assert stage.tts("Hi.", stream=stream).status == 200
        assert known_early == [False]


def test_an_observer_that_fails_costs_no_request():
    with Stage(prompted=False) as stage:
        stage.pool.observers.insert(0, lambda _: 1 / 0)
        assert [stage.tts("Hi.").status for _ in range(2)] == [200, 200]
        assert scrape(stage)["requests_total:done"] == 2


def test_a_request_that_a_worker_holds_but_has_not_begun_is_queued():
    with Stage(prompted=False) as stage:
        stage.send = stage.commands.append  # The worker never answers.
        stage.pool.submit(stage.pool.prepare(Options.checked({"text": "Hi."})))
        figures = scrape(stage)
        assert figures["held_requests:0"] == figures["queue_size"] == stage.health()["queue_size"] == 1
        stage.pool.stop()
