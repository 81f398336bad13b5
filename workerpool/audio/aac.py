"""Padding that gives AAC a constant bit rate.

An ADTS file does not state its length, so players work it out from the size of its first frames. FFmpeg's encoder
makes a frame of silence 30 times smaller than one of speech, and its strict mode (`bt=0`) can loop for ever.
"""

_FILL, _END = 0b110, 0b111  # The ids of a frame's elements.
_MAX_FILL_BYTES = 269


def padded(frame: bytes, size: int) -> bytes:
    """The raw frame with fill elements, which decoders skip, so that it has `size` bytes. A larger one is unchanged."""
    bits = int.from_bytes(frame)
    after = (bits & -bits).bit_length() - 1 + 3  # The end element, and the zeros that complete its byte.
    bits, length = bits >> after, 8 * len(frame) - after
    while (room := 8 * size - 3 - length) >= 8:
        # An element has its id, a count of 4 bits (from 15 on, 8 more), and that many bytes.
        count = min((room - 15) // 8, _MAX_FILL_BYTES)
        if count >= 15:
            header, header_bits = (_FILL << 4 | 15) << 8 | count - 14, 15
        else:
            count = min((room - 7) // 8, 14)
            header, header_bits = _FILL << 4 | count, 7
        bits = (bits << header_bits | header) << 8 * count
        length += header_bits + 8 * count
    length += 3
    return ((bits << 3 | _END) << -length % 8).to_bytes(-(-length // 8))
