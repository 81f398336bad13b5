"""The arithmetic, on records whose right figures can be worked out on paper."""

import itertools
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workerpool.loadtest.client import Record, poisson_arrivals
from workerpool.loadtest.playback import Playback, play
from workerpool.loadtest.plots import _spans, ticks
from workerpool.loadtest.rung import Spread, ladder, summarise
from workerpool.loadtest.texts import long_texts, standard_texts


def record(*chunks, sent=0.0, error=None):
    return Record("text", sent, ended=chunks[-1][0] if chunks else sent + 0.5, chunks=list(chunks), error=error)


@pytest.mark.parametrize(
    ("top", "rungs"),
    [
        (1, [1]),
        (3, [1, 2, 3]),
        (32, [1, 2, 4, 8, 16, 32]),
        (50, [1, 2, 4, 8, 16, 32, 48, 50]),
        (64, [1, 2, 4, 8, 16, 32, 48, 64]),
        (300, [1, 2, 4, 8, 16, 32, 48, 64, 128, 256, 300]),
    ],
)
def test_the_ladder_ends_on_its_top(top, rungs):
    assert ladder(top) == rungs


def test_standard_texts_have_25_words_and_do_not_repeat():
    texts = list(itertools.islice(standard_texts(), 27_720))
    assert {len(text.split()) for text in texts} == {25}
    assert len(set(texts)) == len(texts)


def test_long_texts_differ_and_fill_their_time_at_a_fast_pace():
    texts = list(itertools.islice(long_texts(35), 100))
    assert len(set(texts)) == len(texts)
    assert all(len(text.split()) / (250 / 60) > 35 for text in texts)


def test_arrivals_are_seeded_and_exponentially_spaced():
    arrivals = poisson_arrivals(4, 5000)
    gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
    assert (len(arrivals), arrivals[0]) == (5000, 0)
    assert arrivals == poisson_arrivals(4, 5000) != poisson_arrivals(4, 5000, seed=1)
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.25, 0.25), rel=0.05)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([], None),
        ([(1, 1), (2.5, 1)], Playback(1.5, 3.5, [])),
        ([(1, 1), (3, 1)], Playback(1.5, 4.5, [(2.5, 3.5)])),
        ([(1, 5), (6, 1)], Playback(1.5, 7.5, [])),
        ([(0, 1), (2, 1), (4, 1)], Playback(0.5, 5.5, [(1.5, 2.5), (3.5, 4.5)])),
    ],
)
def test_a_player_stalls_only_when_it_runs_dry(chunks, expected):
    assert play(chunks, 0.5) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 30), st.floats(0.01, 2)), min_size=1).map(sorted), st.floats(0, 2))
def test_playback_is_its_audio_plus_its_stalls(chunks, buffer_seconds):
    playback = play(chunks, buffer_seconds)
    silence = sum(end - start for start, end in playback.stalls)
    assert playback.end - playback.start == pytest.approx(sum(seconds for _, seconds in chunks) + silence)
    assert playback.end > chunks[-1][0]


def test_a_rung_leaves_failed_requests_out_of_its_speed():
    alone = summarise([record((1, 1), (2, 1))])
    records = [record((1, 4), (2, 4)), record((3, 1), (8, 1)), record((0.1, 50), error="cut"), record(error="429")]
    rung = summarise(records, buffer_seconds=0, alone=alone)
    assert (alone.throughput, alone.speed_up) == (1, 1)
    assert (rung.completed, rung.errors, rung.wall_seconds, rung.audio_seconds) == (2, 2, 8, 10)
    assert (rung.throughput, rung.requests_per_second, rung.speed_up) == (1.25, 0.25, 1.25)
    assert rung.real_time_factor == (2 / 8 + 8 / 2) / 2
    assert rung.ttfb_ms == Spread(min=1000, avg=2000, p50=2000, p95=2900, max=3000)
    assert (rung.stalls, rung.stalled_requests, rung.stalled_seconds) == (1, 1, 4)


SMOOTH = record((0.5, 5))


@pytest.mark.parametrize(
    ("records", "held"),
    [
        ([SMOOTH] * 3, 3),
        ([SMOOTH, record((7.5, 5), sent=7)], 1),
        ([SMOOTH] * 5 + [record((0.5, 1), (9, 1))] * 3, 5),
        ([SMOOTH, record((1, 5))], 1),
        ([record((60, 5))] * 8, 0),
        ([SMOOTH, SMOOTH, record(error="429")], 2),
        ([record((0.5, 5), error="cut")], 0),
    ],
)
def test_listeners_are_held_if_they_start_in_time_never_stall_and_play_together(records, held):
    assert summarise(records).listeners_held == held


@settings(derandomize=True, deadline=None)
@given(st.just(0) | st.floats(1e-6, 1e9))
def test_an_axis_covers_its_values_with_a_few_ticks(most):
    marks = ticks(most)
    assert marks[0] == 0 < marks[-1] >= most * (1 - 1e-9)
    assert 2 <= len(marks) <= 7


@pytest.mark.parametrize(("queued", "prefill", "waits_from"), [(0.5, 0.25, 1.75), (None, None, 1), (3, 3, 5)])
def test_a_request_is_drawn_as_speaking_only_from_its_first_audio(queued, prefill, waits_from):
    request = record((5, 1), (5.5, 1), sent=1)
    request.queue_seconds, request.prefill_seconds = queued, prefill
    assert _spans(request, play(request.chunks, 0.2))[2:] == [("waiting", waits_from, 5), ("speaking", 5, 5.5)]
