"""Where the small checkpoints are. tests/fixtures/README.md describes them."""

from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
READBACK = FIXTURES / "readback" / "checkpoint"
REALTIME_READBACK = FIXTURES / "realtime" / "readback" / "checkpoint"
REALTIME_VOICES = FIXTURES / "realtime" / "readback" / "voices"  # hz100.pt to hz6400.pt
