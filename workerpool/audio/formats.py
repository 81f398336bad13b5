"""The output formats, and a caller's checked choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workerpool.errors import InvalidRequest
from workerpool.units import SAMPLE_RATE

_ANY_RATE = range(8_000, 48_001)
_MPEG_RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_OPUS_RATES = (8_000, 12_000, 16_000, 24_000, 48_000)


@dataclass(frozen=True)
class Format:
    content_type: str
    extensions: tuple[str, ...]
    rates: Sequence[int]


FORMATS = {
    "wav": Format("audio/wav", (".wav",), _ANY_RATE),
    "pcm": Format("audio/pcm", (".pcm", ".raw"), _ANY_RATE),
    "mp3": Format("audio/mpeg", (".mp3",), _MPEG_RATES),
    "opus": Format("audio/ogg", (".opus", ".ogg"), _OPUS_RATES),
    "aac": Format("audio/aac", (".aac",), _MPEG_RATES),
    "flac": Format("audio/flac", (".flac",), _ANY_RATE),
    "mulaw": Format("audio/basic", (".mulaw", ".ulaw", ".ul"), (8_000,)),
    "alaw": Format("audio/x-alaw-basic", (".alaw", ".al"), (8_000,)),
}
# `say` also writes these, which are no use as a live stream.
_FILE_FORMATS = FORMATS | {"m4a": Format("audio/mp4", (".m4a",), _MPEG_RATES)}


@dataclass(frozen=True)
class Encoding:
    """What to make of the model's PCM."""

    format: str
    sample_rate: int | None = None
    speed: float = 1.0
    bit_rate: int | None = None  # Bits a second, for a lossy format. The default follows the sample rate.

    def __post_init__(self) -> None:
        if self.format not in _FILE_FORMATS:
            raise InvalidRequest(
                f"Unknown format {self.format[:50]!r}; use {', '.join(_FILE_FORMATS)}.", param="format"
            )
        rates = _FILE_FORMATS[self.format].rates
        if self.rate not in rates:
            allowed = f"{rates[0]} to {rates[-1]}" if isinstance(rates, range) else ", ".join(map(str, rates))
            raise InvalidRequest(
                f"{self.format} does not allow a sample rate of {self.rate}; use {allowed}.", param="sample_rate"
            )

    @property
    def content_type(self) -> str:
        return _FILE_FORMATS[self.format].content_type

    @property
    def rate(self) -> int:
        """The sample rate of the output."""
        if self.sample_rate is not None:
            return self.sample_rate
        rates = _FILE_FORMATS[self.format].rates
        return SAMPLE_RATE if SAMPLE_RATE in rates else rates[0]

    @property
    def is_cheap(self) -> bool:
        """Encoding is a plain copy, not worth a hop to another thread."""
        return self.format in ("wav", "pcm") and self.rate == SAMPLE_RATE and self.speed == 1


def format_of(path: Path) -> str:
    """The format that a file's extension stands for."""
    for name, format in _FILE_FORMATS.items():
        if path.suffix.lower() in format.extensions:
            return name
    known = ", ".join(format.extensions[0] for format in _FILE_FORMATS.values())
    raise InvalidRequest(f"Cannot tell the audio format of {path.name!r}; end the name in {known}.", param="format")
