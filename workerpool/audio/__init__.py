"""Samples in, encoded audio out, and the voice library."""

from workerpool.audio.encoders import FileEncoder, StreamEncoder
from workerpool.audio.formats import Encoding, format_of
from workerpool.audio.library import BUNDLED_FOLDER, VoiceLibrary
from workerpool.audio.official import Downloading, without_waiting
from workerpool.audio.samples import MAX_SAMPLE_BYTES, load_sample

__all__ = [
    "BUNDLED_FOLDER",
    "MAX_SAMPLE_BYTES",
    "Downloading",
    "Encoding",
    "FileEncoder",
    "StreamEncoder",
    "VoiceLibrary",
    "format_of",
    "load_sample",
    "without_waiting",
]
