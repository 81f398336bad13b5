"""The units in which audio is counted."""

SAMPLE_RATE = 24_000
SAMPLE_BYTES = 2  # Audio travels as 16-bit little-endian mono.
FRAME_SAMPLES = 3_200
FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
MAX_SECONDS = 12 * 3600  # Of one request.
