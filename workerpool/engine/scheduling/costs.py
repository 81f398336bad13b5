"""How long each kind of step takes on this machine."""

import math
from dataclasses import dataclass

NEARLY_FREE = 1.2  # A step may always take this many times as long as the smallest step.
SETTLING = 0.05  # The weight of one step in the moving average, `steady`.


@dataclass
class Cost:
    """Seconds that a step takes for its size: a straight line, measured at start-up and corrected as it runs."""

    fixed: float
    each: float

    def __post_init__(self) -> None:
        self.steady = self.fixed, self.each  # A moving average, so that one slow step costs no listener its place.

    def seconds(self, size: float) -> float:
        return self.fixed + self.each * size if size else 0.0

    def size(self, seconds: float) -> int:
        """The largest step that fits in that time, or that takes little longer than the smallest."""
        return math.floor((max(seconds, NEARLY_FREE * self.seconds(1)) - self.fixed) / self.each)

    def lower_to(self, size: float, seconds: float) -> None:
        """Scale the line down to pass through this point, if it lies above it."""
        if (scale := seconds / Cost(*self.steady).seconds(size)) < 1:
            self.fixed, self.each = self.steady = scale * self.steady[0], scale * self.steady[1]

    def observe(self, size: float, seconds: float) -> None:
        """Correct each term in proportion to its part in the estimate."""
        estimate = self.seconds(size)
        error, share = min(max(seconds / estimate, 0.25), 4), self.fixed / estimate
        self.fixed *= error ** (0.25 * share)
        self.each *= error ** (0.25 * (1 - share))
        fixed, each = self.steady
        self.steady = fixed + SETTLING * (self.fixed - fixed), each + SETTLING * (self.each - each)
