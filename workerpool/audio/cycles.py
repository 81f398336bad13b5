"""Frees PyAV's filter graphs without waiting for the garbage collector.

A graph and its filters refer to each other, and PyAV has no call that parts them. The collector sees only a few
small objects there, not FFmpeg's buffers behind them, so it lets hundreds of megabytes pile up.
"""

import gc

import av
import av.filter


def release_graph(owner: av.filter.Graph | av.AudioResampler | av.CodecContext) -> None:
    """Make a graph, or the one inside an encoder, forget its filters. It cannot be used afterwards."""
    for part in gc.get_referents(owner):
        if isinstance(part, av.filter.Graph | av.AudioResampler):
            release_graph(part)
        elif isinstance(owner, av.filter.Graph) and isinstance(part, dict | list):
            part.clear()
