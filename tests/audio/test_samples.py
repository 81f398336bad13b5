import io
import socket
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from tests.audio.sounds import RATE, pcm_of, pitch_of, recording, silence, sound_file, tone
from workerpool.audio import MAX_SAMPLE_BYTES, Encoding, StreamEncoder, load_sample
from workerpool.audio import samples as samples_module
from workerpool.errors import InvalidRequest, TooLarge

PARITY_VOICES = Path(__file__).parents[1] / "fixtures/parity/cases/voices"


def at(rate, channels=1):
    return np.tile(tone(2, rate=rate)[:, None], channels)


def streamed(format):
    encoder = StreamEncoder(Encoding(format))
    return encoder.feed(pcm_of(tone(2))) + encoder.finish()


def with_cover(mp3):
    """Behind an ID3 tag with a 3 MB picture, larger than what FFmpeg reads to recognise a file."""
    picture = b"\0image/png\0\3\0\x89PNG\r\n\x1a\n" + bytes(3_000_000)
    frame = b"APIC" + struct.pack(">IH", len(picture), 0) + picture
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame + mp3


def video():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        pictures, sound = (
            output.add_stream("mpeg4", 1, width=64, height=64),
            output.add_stream("aac", RATE, layout="mono"),
        )
        picture = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
        frame = av.AudioFrame.from_ndarray(tone(2)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux(pictures.encode(picture) + pictures.encode(None) + sound.encode(frame) + sound.encode(None))
    return file.getvalue()


FILES = {
    "8-bit": lambda: sound_file(at(8_000), 8_000, "PCM_U8"),
    "24-bit stereo": lambda: sound_file(at(44_100, 2), 44_100, "PCM_24"),
    "32-bit surround": lambda: sound_file(at(48_000, 6), 48_000, "PCM_32", "WAVEX"),
    "11 channels": lambda: sound_file(at(16_000, 11), 16_000),
    "double": lambda: sound_file(at(192_000), 192_000, "DOUBLE"),
    "telephone": lambda: sound_file(at(8_000), 8_000, "ULAW"),
    "rf64": lambda: sound_file(at(RATE), format="RF64"),
    "aiff": lambda: sound_file(at(22_050), 22_050, format="AIFF"),
    "caf": lambda: sound_file(at(44_100), 44_100, "ALAC_16", "CAF"),
    "flac": lambda: sound_file(at(96_000, 2), 96_000, "PCM_24", "FLAC"),
    "vorbis": lambda: sound_file(at(44_100), 44_100, "VORBIS", "OGG"),
    "mp3": lambda: recording(tone(2, rate=44_100), 44_100, "mp3", "libmp3lame"),
    "mp3 with a cover": lambda: with_cover(streamed("mp3")),
    "video": video,
    "asf": lambda: recording(tone(2, rate=44_100), 44_100, "asf", "mp2"),
    "a phone's m4a": lambda: recording(tone(2, rate=44_100), 44_100, "ipod", "aac"),
    "Safari's mp4": lambda: recording(tone(2), RATE, "mp4", "aac", movflags="empty_moov", frag_duration="500000"),
    "a browser's webm": lambda: recording(tone(2, rate=48_000), 48_000, "webm", "libopus", live="1"),
    **{f"streamed {format}": lambda format=format: streamed(format) for format in ("wav", "opus", "aac", "flac")},
}


@pytest.mark.parametrize("kind", FILES)
def test_common_files_work(kind):
    samples = load_sample(FILES[kind]())
    assert (samples.dtype, samples.ndim) == (np.float32, 1)
    assert len(samples) / RATE == pytest.approx(2, abs=0.1)
    assert pitch_of(samples) == pytest.approx(200, abs=1)
    assert samples.std() == pytest.approx(tone(2).std(), rel=0.1)


@pytest.mark.parametrize("name", ["alto", "bass", "soprano", "tenor"])
def test_a_clean_sample_is_untouched(name):
    data = (PARITY_VOICES / f"{name}.wav").read_bytes()
    whole, _ = soundfile.read(io.BytesIO(data), dtype="int16")
    for file in (data, sound_file(whole, format="FLAC")):
        assert load_sample(file).tobytes() == (whole / 32768).astype(np.float32).tobytes()


def test_sound_in_one_channel_is_heard():
    samples = load_sample(sound_file(np.stack([silence(2), tone(2)], axis=1)))
    assert samples == pytest.approx(tone(2) / 2, abs=1e-4)


@pytest.mark.parametrize(
    ("gains", "level"), [((1, -1), 1), ((1, -0.8), 0.9), ((1, -1, 1, -1), 1), ((1, 0.8), 0.9), ((1, -0.1), 0.45)]
)
def test_inverted_channels_do_not_cancel_out(gains, level):
    samples = load_sample(sound_file(np.outer(tone(2), gains)))
    assert samples == pytest.approx(level * tone(2), abs=1e-4)


def test_a_tag_that_is_not_utf_8_does_no_harm():
    title = b"Caf\xe9\0\0"
    data = bytearray(sound_file(at(16_000), 16_000))
    data[36:36] = b"LIST" + struct.pack("<I8sI", 12 + len(title), b"INFOINAM", len(title)) + title
    assert len(load_sample(bytes(data))) == 2 * RATE


def test_floats_beyond_full_scale_are_scaled_down():
    assert load_sample(sound_file(tone(2, level=30_000), subtype="FLOAT")) == pytest.approx(tone(2, level=1), abs=1e-5)


def test_joined_recordings_may_change_their_rate():
    parts = [recording(tone(2, rate=rate), rate, "adts", "aac") for rate in (44_100, 16_000)]
    samples = load_sample(b"".join(parts))
    assert len(samples) / RATE == pytest.approx(4, abs=0.2)
    assert pitch_of(samples[-RATE:]) == pytest.approx(200, abs=1)


@pytest.mark.parametrize("kind", ["streamed wav", "flac", "mp3", "a browser's webm"])
def test_a_cut_file_gives_what_it_holds(kind):
    data = FILES[kind]()
    assert 1 <= len(load_sample(data[: len(data) * 4 // 5 | 1])) / RATE < 2


@pytest.mark.parametrize("level", [0.9, 0.005])
@pytest.mark.parametrize(("before", "after", "seconds"), [(0.5, 0.5, 3), (0.6, 0.3, 2.4), (0, 4, 2.1), (40, 40, 2.2)])
def test_long_silence_at_the_ends_is_trimmed(before, after, seconds, level):
    sound = np.concatenate([silence(before), tone(2, level=level), silence(after)])
    hum = tone(len(sound) / RATE, 50, level / 300)
    assert len(load_sample(sound_file(sound + hum))) == round(seconds * RATE)


@pytest.mark.parametrize(
    ("parts", "seconds"),
    [
        ([tone(30)], 30),
        ([tone(45)], 30),
        ([silence(10), tone(29)], 29.1),
        ([tone(20), silence(0.3), tone(6.7), silence(0.3), tone(10)], 27.1),
        ([tone(2), silence(0.3), tone(40)], 30),
        ([tone(5), silence(40), tone(5)], 5.1),
        ([tone(450)], 30),
    ],
)
def test_a_long_sample_is_cut_at_a_late_pause(parts, seconds):
    assert len(load_sample(sound_file(np.concatenate(parts)))) == round(seconds * RATE)


def claiming(channels, rate):
    data = bytearray(sound_file(tone(2)))
    struct.pack_into("<HI", data, 22, channels, rate)
    return bytes(data)


UNUSABLE = {
    "empty": (lambda: b"", "not readable"),
    "text": (lambda: b"Speaker 1: hello\n" * 100, "not readable"),
    "only a header": (lambda: sound_file(tone(2))[:30], "not readable"),
    "m4a without its index": (lambda: FILES["a phone's m4a"]()[:5000], "not readable"),
    "65,535 channels": (lambda: claiming(65_535, RATE), "not readable"),
    "2 GHz": (lambda: claiming(1, 2**31 - 1), "not readable|under a second"),
    "1 Hz": (lambda: claiming(1, 1), "not readable|silent"),
    "zeros": (lambda: sound_file(silence(3)), "silent"),
    "an offset": (lambda: sound_file(silence(3) + 0.1), "silent"),
    "an hour of silence": (lambda: sound_file(np.zeros(3600 * 8_000, np.int16), 8_000, format="FLAC"), "silent"),
    "short": (lambda: sound_file(tone(0.99)), "under a second"),
    "a click": (lambda: sound_file(np.concatenate([silence(2), tone(0.2), silence(2)])), "under a second"),
    "NaN": (lambda: sound_file(np.append(tone(2), np.nan), subtype="FLOAT"), "not numbers"),
    "infinity": (lambda: sound_file(np.append(tone(2), np.inf), subtype="FLOAT"), "not numbers"),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_sample_is_refused(kind):
    make, reason = UNUSABLE[kind]
    with pytest.raises(InvalidRequest, match=reason):
        load_sample(make())


def test_the_size_limit():
    data = sound_file(tone(2)).ljust(MAX_SAMPLE_BYTES, b"\0")
    assert len(load_sample(data)) == 2 * RATE
    with pytest.raises(TooLarge):
        load_sample(data + b"\0")


def test_a_slow_decoding_is_stopped(monkeypatch):
    monkeypatch.setattr(samples_module, "_DECODE_TIMEOUT", 0.001)
    with pytest.raises(InvalidRequest, match="too long to decode"):
        load_sample(FILES["flac"]())


def test_no_other_file_or_url_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(FILES["mp3"]())
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            "ffconcat version 1.0\nfile other.mp3\n",
            playlist.format(tmp_path / "other.mp3"),
            playlist.format(f"http://127.0.0.1:{server.getsockname()[1]}/other.mp3"),
        ):
            with pytest.raises(InvalidRequest, match="not readable"):
                load_sample(text.encode())
        with pytest.raises(BlockingIOError):
            server.accept()
