"""Samples in, encoded audio out, and the voice library."""

from workerpool.audio.encoders import FileEncoder, StreamEncoder
from workerpool.audio.formats import Encoding, format_of
from workerpool.audio.library import BUNDLED_FOLDER, VoiceLibrary
from workerpool.audio.names import split_names
from workerpool.audio.samples import MAX_SAMPLE_BYTES, load_sample
from workerpool.audio.waiting import Loading, without_waiting

__all__ = [
    "BUNDLED_FOLDER",
    "MAX_SAMPLE_BYTES",
    "Encoding",
    "FileEncoder",
    "Loading",
    "StreamEncoder",
    "VoiceLibrary",
    "format_of",
    "load_sample",
    "split_names",
    "without_waiting",
]
