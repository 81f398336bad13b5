"""Prefill workers, policies and memory budgets, through real daemons."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import parity
from tests.cluster.callers import PARITY_DB, check_all_parity, check_parity, processed, workers
from tests.http.stage import ask
from tests.support import Daemon, heard, until
from tools import parity_cases

SHORT = 20  # Bytes.


@pytest.fixture(scope="module")
def split():
    flags = ["--prefill_workers", 1, "--voices", parity_cases.VOICES]
    with Daemon(*flags, model=parity_cases.CHECKPOINT) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def spread(tones):
    flags = ["--device", "cpu,cpu", "--prefill_workers", 1, "--prefill_min_bytes", SHORT, "--batch_per_worker", 4]
    with Daemon(*flags, "--memory_per_worker", "1GiB", "--voices", tones) as daemon:
        yield daemon


def voice_lookups(daemon) -> float:
    """A worker that is handed its KV looks no voice up."""
    counts = re.findall(r"^workerpool_voice_cache_total\S* (\S+)", daemon.call("/metrics").body.decode(), re.MULTILINE)
    return sum(map(float, counts))


def test_parity_with_a_prefill_worker(split):
    assert [worker["role"] for worker in workers(split)] == ["decode", "prefill"]
    for case in parity_cases.CASES:
        check_parity(split, case)
    check_all_parity(split, stream=True)
    requests = 2 * len(parity_cases.CASES)
    assert processed(split) == [requests, requests]
    assert split.health()["total_processed"] == voice_lookups(split) == requests


def test_decode_workers_prefill_for_themselves_when_no_prefill_worker_is_up(split):
    [before] = workers(split, "prefill")
    reader = psutil.Process(before["pid"])
    reader.suspend()
    stranded = ask(split, **parity_cases.options(parity_cases.CASES[0]))
    until(lambda: split.health()["queue_size"])
    reader.kill()
    assert parity.score(parity_cases.CASES[0], stranded.getresponse().read()) >= PARITY_DB
    assert processed(split, "prefill") == [before["processed"]]
    until(lambda: workers(split, "prefill")[0]["state"] == "ready")
    check_parity(split, parity_cases.CASES[1])
    assert processed(split, "prefill") == [before["processed"] + 1]


@pytest.mark.parametrize(("size", "prefilled"), [(SHORT - 1, 0), (SHORT, 1)])
def test_short_texts_go_direct(spread, size, prefilled):
    [before], text = processed(spread, "prefill"), "é" + "a" * (size - 3) + "."
    assert heard(spread.tts(text, voice="c").body) == [("c", text)]
    assert processed(spread, "prefill") == [before + prefilled]


@pytest.mark.parametrize(
    ("text", "options", "spoken"),
    [
        ("[pause 1s] It opens with some silence.", {}, [("a", "It opens with some silence.")]),
        ("The first generation. [pause 0.5s] The second.", {}, [("a", "The first generation. The second.")]),
        ("Speaker 1: One voice here.\nSpeaker 2: Another.", {}, [("a", "One voice here."), ("b", "Another.")]),
        ("Only three frames of this are made.", {"max_seconds": 0.4}, [("a", "On")]),
    ],
)
def test_scripts_survive_the_hand_over(spread, text, options, spoken):
    [before] = processed(spread, "prefill")
    assert heard(spread.tts(text, voice=["a", "b"], **options).body) == spoken
    assert processed(spread, "prefill") == [before + 1]


def test_each_job_of_a_file_is_prefilled_once_and_both_decode_workers_share_them(spread):
    before, lookups, total = processed(spread), voice_lookups(spread), spread.health()["total_processed"]
    lines = [("abcd"[number % 4], f"Line {number}.") for number in range(10)]
    script = "\n".join(f"{voice}: {text} [pause 0.2s]" for voice, text in lines)
    assert heard(spread.tts(script, voice={voice: voice for voice in "abcd"}).body) == lines
    assert processed(spread) == [count + 1 for count in before]
    assert (voice_lookups(spread), spread.health()["total_processed"]) == (lookups + len(lines), total + 1)


def test_a_limit_inside_an_opening_pause_gives_the_same_silence(spread):
    direct, handed = (spread.tts(f"[pause 2s] {text}", max_seconds=1) for text in ("Hi.", "This one is long enough."))
    assert direct.status == 200
    assert handed.body == direct.body


def test_more_callers_than_slots_each_hear_their_own(spread):
    asked = [("abcd"[n % 4], f"Caller {n} {'waits and ' * (n % 3)}speaks.") for n in range(24)]
    with ThreadPoolExecutor(len(asked)) as threads:
        replies = threads.map(lambda pair: spread.tts(pair[1], voice=pair[0]), asked)
    assert [heard(reply.body) for reply in replies] == [[pair] for pair in asked]


def shares_beside_a_long_request(daemon):
    """How many of four short requests, one after another, go to the worker with the long one and to the idle one."""
    with contextlib.closing(ask(daemon, text="It goes on and on. " * 250, stream=True)):
        busy = until(lambda: [worker["id"] for worker in workers(daemon)[:2] if worker["active"]])[0]
        before = processed(daemon)
        for _ in range(4):
            assert daemon.tts("Hi.").status == 200
        after = processed(daemon)
    return [after[worker] - before[worker] for worker in (busy, 1 - busy)]


def test_least_loaded_avoids_the_busy_worker(spread):
    assert shares_beside_a_long_request(spread) == [0, 4]


def test_round_robin_takes_turns():
    with Daemon("--workers", 2, "--policy", "round_robin") as daemon:
        assert shares_beside_a_long_request(daemon) == [2, 2]


@pytest.mark.parametrize(
    ("flags", "numbers"),
    [
        (["--memory_per_worker", "1MiB"], r"may use 1\.0 MiB, but needs [\d.]+ MiB for weights, [\d.]+ MiB for its"),
        (["--memory_per_worker", "0.6", "--workers", 2], r"2 x [\d.]+ GiB is more than the [\d.]+ GiB of cpu"),
    ],
)
def test_a_budget_that_cannot_work_is_refused_with_its_numbers(flags, numbers):
    with Daemon("--device", "cpu", *flags, wait=False) as daemon:
        assert daemon.process.wait(300) == 2
    assert re.search(numbers, daemon.log.splitlines()[-1])
    assert "Traceback" not in daemon.log
