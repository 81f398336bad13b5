import gc
import io
import itertools
import wave
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.audio.sounds import RATE, decode, pcm_of, pitch_of, recording, silence, spelled, tone
from tools.readback import text_of
from workerpool.audio import BUNDLED_FOLDER, Encoding, FileEncoder, StreamEncoder
from workerpool.audio.aac import padded
from workerpool.audio.formats import FORMATS

TEXT = "Last word"
PCM = pcm_of(spelled(TEXT))
FRAME_BYTES = 6_400
EVERY_RATE = [
    Encoding(name, rate)
    for name, format in FORMATS.items()
    for rate in (format.rates if len(format.rates) < 20 else (8_000, 24_000, 44_100, 47_999))
]


def whole(encoding, pcm):
    file = io.BytesIO()
    encoder = FileEncoder(encoding, file)
    encoder.write(pcm)
    encoder.close()
    return file.getvalue()


def streamed(encoding, pcm, cuts=None):
    encoder = StreamEncoder(encoding)
    edges = [0, *sorted(range(FRAME_BYTES, len(pcm), FRAME_BYTES) if cuts is None else cuts), len(pcm)]
    return b"".join([*(encoder.feed(pcm[start:end]) for start, end in itertools.pairwise(edges)), encoder.finish()])


@pytest.mark.parametrize("encode", [whole, streamed])
@pytest.mark.parametrize("encoding", EVERY_RATE, ids=lambda encoding: f"{encoding.format}-{encoding.rate}")
def test_every_format_and_rate_reads_back(encoding, encode):
    samples, rate = decode(encode(encoding, PCM), encoding)
    assert text_of(samples, rate) == TEXT
    assert rate == (48_000 if encoding.format == "opus" else encoding.rate)


@pytest.mark.parametrize("encode", [whole, streamed])
@pytest.mark.parametrize("format", FORMATS)
def test_the_last_milliseconds_are_flushed(format, encode):
    sound = np.concatenate([silence(0.517), tone(0.01, 1000)])
    samples, rate = decode(encode(Encoding(format), pcm_of(sound)), Encoding(format))
    assert (samples**2).sum() / rate == pytest.approx((sound**2).sum() / RATE, rel=0.25)


@pytest.mark.parametrize("format", FORMATS)
def test_the_first_frame_yields_sound(format):
    samples, _ = decode(StreamEncoder(Encoding(format)).feed(pcm_of(tone(3200 / RATE))), Encoding(format))
    assert np.abs(samples).max() > 0.1


def test_wav_and_pcm_are_the_models_samples():
    assert whole(Encoding("pcm"), PCM) == streamed(Encoding("pcm"), PCM) == PCM
    expected = io.BytesIO()
    with wave.open(expected, "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(PCM)
    assert whole(Encoding("wav"), PCM) == expected.getvalue()


def test_a_streamed_wav_has_unknown_sizes():
    data = streamed(Encoding("wav"), PCM)
    assert data[4:8] == data[40:44] == b"\xff" * 4
    with wave.open(io.BytesIO(data)) as wav:
        assert wav.readframes(len(PCM)) == PCM


@pytest.mark.parametrize("format", ["wav", "flac", "mp3", "opus"])
@pytest.mark.parametrize(("rate", "speed"), [(24_000, 1), (16_000, 1), (48_000, 0.5)])
def test_a_whole_file_carries_its_true_length(format, rate, speed, tmp_path):
    with (tmp_path / "out").open("wb") as file:
        encoder = FileEncoder(Encoding(format, rate, speed), file)
        encoder.write(pcm_of(np.concatenate([tone(1.034), silence(0.2)])))
        assert encoder.close() == encoder.close() == 1.234 / speed
        assert soundfile.info(file.name).frames == round(1.234 / speed * rate)
        assert not file.closed


def test_a_wav_past_4_gib_becomes_rf64(tmp_path):
    with (tmp_path / "long.wav").open("wb") as file:
        encoder = FileEncoder(Encoding("wav", speed=0.25), file)
        file.seek(2**32, io.SEEK_CUR)  # A hole stands for hours of silence.
        encoder.write(PCM)
        seconds = encoder.close()
    info = soundfile.info(file.name)
    (tmp_path / "long.wav").unlink()
    assert (info.format, info.frames) == ("RF64", 2**31 + round(seconds * RATE))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rate=st.just(RATE) | st.integers(8_000, 48_000),
    speed=st.just(1) | st.floats(0.25, 4),
    cuts=st.lists(st.integers(0, len(PCM)), max_size=12),
)
def test_streamed_pcm_equals_whole_pcm(rate, speed, cuts):
    encoding = Encoding("pcm", rate, speed)
    assert streamed(encoding, PCM, cuts) == whole(encoding, PCM)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(speed=st.sampled_from([0.25, 0.5, 1.25, 2, 4]) | st.floats(0.25, 4), seconds=st.floats(1, 2))
def test_speed_keeps_the_pitch_and_the_tail(speed, seconds):
    sound = np.concatenate([tone(seconds, 300), tone(0.1, 3000)])
    samples = np.frombuffer(whole(Encoding("pcm", speed=speed), pcm_of(sound)), np.int16) / 32768
    assert -1 <= len(samples) - len(sound) / speed <= 0.05 * RATE / min(speed, 1)
    assert pitch_of(samples) == pytest.approx(300, abs=10)
    power = np.abs(np.fft.rfft(samples)) ** 2
    assert power[len(power) // 6 :].sum() / power.sum() > 0.25 * 0.1 / (seconds + 0.1)


@pytest.mark.parametrize("speed", [0.25, 1, 4])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("samples", [0, 1])
def test_next_to_no_audio_is_no_error(format, speed, samples):
    encoder = FileEncoder(Encoding(format, speed=speed), io.BytesIO())
    encoder.write(bytes(2 * samples))
    assert encoder.close() < 0.001


@pytest.mark.parametrize("format", FORMATS)
def test_any_thread_gives_the_same_bytes(format):
    encoding = Encoding(format, speed=1.5)
    encoder, parts = StreamEncoder(encoding), []
    for start in range(0, len(PCM), FRAME_BYTES):
        with ThreadPoolExecutor(1) as thread:
            parts.append(thread.submit(encoder.feed, PCM[start : start + FRAME_BYTES]).result())
    assert b"".join(parts) + encoder.finish() == streamed(encoding, PCM)


def test_streams_keep_no_threads():
    before = psutil.Process().num_threads()
    encoders = [StreamEncoder(Encoding(format, 8_000, 1.5)) for format in FORMATS for _ in range(4)]
    for encoder in encoders:
        encoder.feed(PCM)
    assert psutil.Process().num_threads() < before + 4


@pytest.mark.parametrize("format", FORMATS)
def test_a_full_disk_is_an_error(format):
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 2_000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    encoder = FileEncoder(Encoding(format), Small())
    with pytest.raises(OSError, match="No space"):
        encoder.write(PCM * 10)
        encoder.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", FORMATS)
def test_an_abandoned_encoder_goes_quietly(format, tmp_path, capfd):
    with (tmp_path / "out").open("wb") as file:
        encoders = FileEncoder(Encoding(format), file), StreamEncoder(Encoding(format))
        encoders[0].write(PCM)
        encoders[1].feed(PCM)
    cycle = [encoders]
    cycle.append(cycle)
    del encoders, cycle
    gc.collect()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_a_dropped_encoder_leaves_nothing_to_the_garbage_collector(format, finished):
    def alive():
        kinds = (av.filter.Graph, av.CodecContext, av.container.Container, av.AudioFrame)
        return sum(issubclass(type(thing), kinds) for thing in gc.get_objects())

    gc.disable()
    try:
        before, encoder = alive(), StreamEncoder(Encoding(format, speed=1.5))
        encoder.feed(PCM)
        assert alive() > before
        if finished:
            encoder.finish()
        del encoder
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("rate", [8_000, 24_000, 48_000])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (3, 0), (0, 3)])
def test_an_aac_file_shows_its_length(rate, before, after):
    speech, _ = soundfile.read(BUNDLED_FOLDER / "oak.wav", 4 * RATE)
    sound = np.concatenate([silence(before), speech, silence(after)])
    with av.open(io.BytesIO(streamed(Encoding("aac", rate), pcm_of(sound)))) as file:
        shown = file.duration / av.time_base
    assert shown == pytest.approx(len(sound) / RATE + 1024 / rate, rel=0.03)


def test_padding_changes_no_sample_of_an_aac_frame():
    with av.open(io.BytesIO(recording(tone(1), RATE, "mp4", "aac"))) as file:
        stream = file.streams.audio[0]
        frames, extradata = (
            [bytes(packet) for packet in file.demux(stream) if packet.size],
            stream.codec_context.extradata,
        )

    def decoded(frames):
        codec = av.CodecContext.create("aac", "r")
        codec.extradata = extradata
        return b"".join(out.to_ndarray().tobytes() for frame in frames for out in codec.decode(av.Packet(frame)))

    expected = decoded(frames)
    for extra in [*range(-1, 20), *range(265, 290), 600]:
        longer = [padded(frame, len(frame) + extra) for frame in frames]
        assert [len(frame) for frame in longer] == [len(frame) + max(extra, 0) for frame in frames]
        assert decoded(longer) == expected
