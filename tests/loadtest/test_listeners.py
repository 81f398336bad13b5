"""The search for the most listeners held: its steps, its rule, and whole runs."""

import asyncio
import json
import math
import threading

import pytest

from tests.http.stage import Stage
from tests.support import heard
from workerpool.loadtest import LoadSettings, run
from workerpool.loadtest.client import Record
from workerpool.loadtest.listeners import next_count, why_not_held
from workerpool.loadtest.rung import summarise


def trials(capacity, top=100_000):
    held = {}
    while count := next_count(held, top):
        assert count not in held
        held[count] = count <= capacity
    return list(held)


def test_the_search_doubles_then_bisects():
    assert trials(5) == [1, 2, 4, 8, 6, 5]
    assert trials(0) == [1]
    assert trials(50, top=6) == [1, 2, 4, 6]


def test_the_search_tries_the_capacity_and_one_more_in_few_trials():
    for capacity in range(1, 600):
        tried = trials(capacity)
        assert {capacity, capacity + 1} <= set(tried)
        assert len(tried) <= 2 * capacity.bit_length()


def listener(*chunks, ended=0.0, **fields):
    return Record("text", sent=0.0, ended=ended, chunks=list(chunks), **fields)


def served(wait=0.5):
    return listener((wait, 30), ended=wait)


@pytest.mark.parametrize(
    ("records", "now", "reason"),
    [
        ([served()] * 3, 99, None),
        ([listener(*[(0.5, 3200 / 24000)] * 225, ended=1)], 1, None),
        ([served(), listener((0.5, 29.9), ended=1)], 1, "ended after 29.9 s"),
        ([served(), listener((0.5, 1), (1.8, 29), ended=2)], 2, "stalled"),
        ([served(), listener((0.5, 30), ended=1, error="cut")], 1, "failed"),
        ([served(1.1)], 2, "p95"),
        ([served()] * 39 + [served(3)], 3, None),
        ([served()] * 37 + [served(3)] * 3, 3, "p95"),
        ([served()] * 39 + [served(60)], 60, "waited"),
        # While the trial runs:
        ([listener((0.5, 1))], 1.6, None),
        ([listener((0.5, 1))], 1.8, "stalled"),
        ([listener()], 0.9, None),
        ([listener()], 1.1, "p95"),
    ],
)
def test_a_trial_fails_as_soon_as_that_is_certain_and_no_sooner(records, now, reason):
    found = why_not_held(records, buffer_seconds=0.2, now=now)
    assert reason in found if reason else found is None


def test_a_listener_who_hung_up_is_neither_completed_nor_an_error():
    records = [listener((0.5, 1), ended=4, abandoned=True), listener(ended=4, abandoned=True)]
    rung = summarise(records, buffer_seconds=0)
    assert (rung.completed, rung.errors, rung.audio_seconds, rung.stalls, rung.stalled_seconds) == (0, 0, 1, 1, 2.5)


@pytest.fixture
def search(monkeypatch, tmp_path):
    """A whole run with no limit on waiting, so that the speed of this machine decides nothing."""
    for name, value in {"FIRST_AUDIO_SECONDS": math.inf, "LONGEST_WAIT_SECONDS": math.inf}.items():
        monkeypatch.setattr(f"workerpool.loadtest.listeners.{name}", value)
    monkeypatch.setattr("workerpool.loadtest.listeners.ARRIVAL_SECONDS", 0.1)
    monkeypatch.setattr("workerpool.loadtest.listeners.CHECK_SECONDS", 0.05)

    def search(server, **flags):
        files = {"json": str(tmp_path / "out.json"), "report": str(tmp_path / "out.html")}
        load = LoadSettings(url=server.url, listeners=True, buffer_ms=60_000, **files, **flags)
        status = asyncio.run(run(load, server.url, None, None))
        return status, json.loads((tmp_path / "out.json").read_text()), (tmp_path / "out.html").read_text()

    return search


def test_a_search_finds_what_a_server_holds_and_gives_up_a_failed_trial(search, capsys):
    with Stage() as stage:

        def worker():
            # The first is the warm-up. Of four, one is cut short and the others never start.
            for count, answered, frames in (1, 1, 1), (1, 1, 230), (2, 2, 230), (4, 1, 15), (3, 3, 230):
                jobs = [stage.job() for _ in range(count)]
                for job in jobs[:answered]:
                    stage.begin(job, frames)
                    stage.end(job)
                for job in jobs[answered:]:
                    stage.await_cancel(job)
                    stage.end(job)

        threading.Thread(target=worker, daemon=True).start()
        status, results, page = search(stage, text="Hello there.")
    outcomes = [(rung["requests"], rung["listeners_held"], rung["completed"]) for rung in results["rungs"]]
    assert outcomes == [(1, 1, 1), (2, 2, 2), (4, 0, 1), (3, 3, 3)]
    assert (status, results["listeners_held"]) == (0, 3)
    for report in capsys.readouterr().out, page:
        assert "This server held 3 listeners for 30 s" in report
        assert "with 4, a stream ended after 2.0 s" in report


def test_a_model_that_stops_with_its_text_is_given_enough_to_say(daemon, search, tmp_path):
    status, results, page = search(daemon, concurrent=1, save=str(tmp_path))
    [record] = results["rungs"][0]["records"]
    assert (status, results["listeners_held"]) == (0, 1)
    assert "it may hold more" in page
    [(_, said)] = heard((tmp_path / "listeners-1" / "000.wav").read_bytes())
    assert len(said) > 250
    assert record["text"].startswith(said)


def test_a_text_that_ends_too_soon_holds_nobody(daemon, search):
    _, results, page = search(daemon, text="Hi.")
    assert (results["listeners_held"], len(results["rungs"])) == (0, 1)
    assert "held no listener: even with one alone, a stream ended after" in page
