"""The Piper engine on its real models, which are downloaded once."""

import importlib.util
import io
import itertools
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import soundfile

from tests.support import Daemon
from workerpool.engine.piper.engine import PiperEngine
from workerpool.engine.piper.voices import load_readers
from workerpool.errors import SetupError
from workerpool.messages import Audio, Failed, Finished, Hold, Job, Segment, Stats, Turn, Voice
from workerpool.units import SAMPLE_RATE

needs_piper = pytest.mark.skipif(not importlib.util.find_spec("piper"), reason="needs the piper extra")


@pytest.fixture(scope="module")
def readers():
    if not importlib.util.find_spec("piper"):
        pytest.skip("needs the piper extra")
    readers = load_readers(threads=1)
    for reader in readers.values():  # The models draw their own noise, and take no seed.
        reader.model.config.noise_scale = reader.model.config.noise_w_scale = 0
    return readers


@pytest.fixture
def engine(readers):
    return PiperEngine(readers, 0.01)


def job(id, *turns, voices=("hazel",), max_frames=1000, listener=False):
    turns = [Turn(0, turn) if isinstance(turn, str) else turn for turn in turns]
    voices = [Voice(name, name, b"", 0, bundled=True) for name in voices]
    limits = {"max_frames": max_frames, "required_frames": 1}
    return Job(id=id, turns=turns, voices=voices, seed=0, cfg_scale=1, steps=1, listener=listener, **limits)


def drain(engine):
    events = []
    while engine.busy:
        events += [event for event in engine.step() if isinstance(event, Audio | Finished | Failed)]
    return events


def speak(engine, job):
    engine.add(job)
    *audio, ending = drain(engine)
    return np.frombuffer(b"".join(event.pcm for event in audio), "<i2"), ending


def pitch(samples):
    """The median over loud windows of the strongest period, in Hz."""
    windows = samples[: len(samples) // 1200 * 1200].reshape(-1, 1200).astype(float)
    loud = windows[windows.std(axis=1) > samples.std()]
    echoes = np.fft.irfft(np.abs(np.fft.rfft(loud, 2400)) ** 2)
    return SAMPLE_RATE / np.median(60 + echoes[:, 60:340].argmax(axis=1))


def test_without_noise_a_reading_repeats(readers):
    assert np.array_equal(next(readers["oak"].read("Hello.")), next(readers["oak"].read("Hello.")))


def test_each_turn_has_its_segment_and_its_voice(engine):
    text = "Many more lemons were in the yellow room."
    samples, ending = speak(engine, job(1, Turn(1, text), Turn(0, text), voices=("hazel", "rowan")))
    first, second = ending.segments
    assert (ending.ending, first, second) == ("stop", Segment(0, first.end, 0), Segment(first.end, len(samples), 1))
    assert pitch(samples[: first.end]) < 150 < pitch(samples[first.end :])


def test_a_shifted_voice_is_lower_and_no_slower(readers):
    ivy, oak = (next(readers[name].read("Many more lemons were in the yellow room.")) for name in ("ivy", "oak"))
    assert 0.65 < pitch(oak) / pitch(ivy) < 0.92
    assert 0.8 < len(oak) / len(ivy) < 1.25


def test_a_limit_cuts_exactly_and_claims_no_text(engine):
    samples, ending = speak(engine, job(1, "This takes well over a second to say.", max_frames=3))
    assert (len(samples), ending) == (9600, Finished(1, "length", [Segment(0, 9600, None)]))


def test_jobs_take_turns_by_the_sentence(engine):
    engine.add(job(1, "One. Two. Three."))
    engine.add(job(2, "Four. Five."))
    assert [event.id for event in drain(engine) if isinstance(event, Audio)] == [1, 2, 1, 2, 1]


def test_a_listener_goes_first_until_it_has_a_buffer_and_files_then_take_their_turns(engine, monkeypatch):
    monkeypatch.setattr("workerpool.engine.piper.engine.time", SimpleNamespace(monotonic=lambda: 1.0))
    for id in 1, 2:
        engine.add(job(id, "One."))
    engine.add(
        job(9, "One. " + "This sentence is long enough to play for well over three seconds. " * 2, listener=True)
    )
    assert [event.id for event in drain(engine) if isinstance(event, Audio)] == [9, 9, 1, 2, 9]


def test_the_listener_nearest_to_an_underrun_goes_first_and_one_that_gives_way_goes_last(engine, monkeypatch):
    monkeypatch.setattr("workerpool.engine.piper.engine.time", SimpleNamespace(monotonic=lambda: 1.0))
    for id in 1, 2, 3, 4:
        engine.add(job(id, "One.", listener=id < 4))
    for change in Hold(1, False, 9), Hold(3, True, 2), Hold(4, True, 1):
        engine.hold(change)
    assert [event.id for event in drain(engine) if isinstance(event, Audio)] == [4, 3, 2, 1]


def test_a_file_gets_a_sentence_though_listeners_are_always_due(engine, monkeypatch):
    monkeypatch.setattr("workerpool.engine.piper.engine.time", SimpleNamespace(monotonic=itertools.count().__next__))
    engine.add(job(1, "One."))
    engine.add(job(9, "One. " * 9, listener=True))
    events = []
    while engine.busy:
        events += engine.step()
    assert 2 < [event.id for event in events if isinstance(event, Audio)].index(1) < 9
    assert [event.pace for event in events if isinstance(event, Stats)][-1].each > engine.ready.pace.each


def test_pause_and_cancel_touch_only_their_job(engine):
    for id in 1, 2, 3:
        engine.add(job(id, "Hi."))
    engine.pause(1, True)
    engine.pause(2, True)
    engine.cancel(2)
    engine.pause(2, True)
    assert [(type(event), event.id) for event in drain(engine)] == [(Audio, 3), (Finished, 3)]
    engine.pause(1, False)
    assert [(type(event), event.id) for event in drain(engine)] == [(Audio, 1), (Finished, 1)]


def test_a_failure_stays_with_its_job(engine):
    engine.add(job(1, "Hi.", voices=["nobody"]))
    engine.add(job(2, "Hi."))
    assert [(type(event), event.id) for event in drain(engine)] == [(Failed, 1), (Audio, 2), (Finished, 2)]


@pytest.mark.parametrize("text", ["See [[1999]]", "See\x001999", "See \x011999"])
def test_text_is_never_a_command(readers, text):
    """The year alone takes over a second."""
    assert sum(map(len, readers["hazel"].read(text))) > 1.2 * SAMPLE_RATE


def test_a_run_on_is_cut_into_clauses(readers):
    seconds = [len(clause) / SAMPLE_RATE for clause in readers["hazel"].read("777 " * 12)]
    assert len(seconds) > 1
    assert sum(seconds) > 15


@needs_piper
def test_the_daemon_speaks_bundled_voices_only_and_without_torch(tones):
    with Daemon("--voices", tones, model="piper") as daemon:
        reply = daemon.tts("Hello there.", voice="alloy")
        samples, rate = soundfile.read(io.BytesIO(reply.body))
        assert (rate, reply.headers["X-Finish-Reason"]) == (24_000, "stop")
        assert 0.4 < len(samples) / rate < 3
        [take] = daemon.tts("[pause 0.5s] One. [pause 7s] Two.", response="json").json["takes"]
        one, two = take["segments"]
        assert (one["start"], two["start"] - one["end"], two["end"]) == pytest.approx((0.5, 7, take["duration"]))
        refusal = daemon.tts("Hello there.", voice="a")
        assert (refusal.status, "bundled voice" in refusal.json["error"]["message"]) == (400, True)
        if sys.platform == "linux":
            worker = psutil.Process(daemon.health()["worker_states"][0]["pid"])
            libraries = " ".join(Path(mapped.path).name for mapped in worker.memory_maps())
            assert "onnxruntime" in libraries
            assert "libtorch" not in libraries


def test_a_missing_extra_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "piper", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[piper\]'"):
        load_readers(threads=1)


@needs_piper
@pytest.mark.parametrize(("flags", "hint"), [([], "cannot be downloaded"), (["--prefill_workers=1"], "drop --prefill")])
def test_what_cannot_start_says_so_in_one_line(flags, hint, tmp_path):
    command = [sys.executable, "-m", "workerpool", "say", "Hi.", "-o", tmp_path / "hi.wav", "--model=piper", *flags]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert (done.returncode, hint in line) == (2, True)


def test_when_idle_it_corrects_a_pace_that_was_measured_on_a_busy_machine(readers):
    [stats] = PiperEngine(readers, 1e4).measure()
    assert 0 < stats.pace.each < 100
