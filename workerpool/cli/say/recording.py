"""The audio file that `say` writes, and its progress bar."""

import os
import stat
from pathlib import Path
from typing import BinaryIO, Self

from rich.progress import TaskProgressColumn, TimeRemainingColumn

from workerpool.audio import Encoding, FileEncoder
from workerpool.cli.bar import progress_bar
from workerpool.cli.output import Output, standard_output, writing
from workerpool.units import SAMPLE_BYTES, SAMPLE_RATE


class Recording:
    """Opened at the first audio, so that a run that fails early leaves no file behind.

    However its `with` block is left, the file is finished and plays. No path means standard output.
    """

    def __init__(self, path: Path | None, encoding: Encoding, expected_seconds: float) -> None:
        self.name = str(path or "standard output")
        self.seconds = 0.0
        self._output = Output(path) if path else None
        self._encoding, self._expected = encoding, expected_seconds / encoding.speed
        self._open: tuple[BinaryIO, FileEncoder] | None = None
        self._bar = progress_bar(TaskProgressColumn(), TimeRemainingColumn())
        self._task = self._bar.add_task("waiting", total=None)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._open:
                file, encoder = self._open
                with writing(self.name), file:
                    encoder.close()
        finally:
            if self._output and not self.seconds:
                self._output.discard()
            if not self._bar.disable:
                self._bar.stop()

    def commit(self) -> None:
        """After the `with` block, if the speech is whole: it takes the place of an older file."""
        if self._output:
            self._output.commit()

    @property
    def remains(self) -> str:
        """Where the audio is, after a run that did not finish."""
        if self._output and self._output.partial:
            return f"{self.name} is unchanged, and {self._output.partial} has the first {self.length}."
        return f"{self.name} is incomplete: it has the first {self.length}."

    @property
    def can_start_over(self) -> bool:
        """Whether it has audio, in a file and not in a pipe or a device."""
        return bool(self._output and self._open and stat.S_ISREG(os.fstat(self._open[0].fileno()).st_mode))

    def start_over(self) -> None:
        assert self._open
        file, encoder = self._open
        with writing(self.name):
            encoder.close()
            file.seek(0)
            file.truncate()
            self._open = file, FileEncoder(self._encoding, file)
        self.seconds = 0.0

    def tell(self, stage: str) -> None:
        self._bar.update(self._task, description=stage)

    def write(self, pcm: bytes) -> None:
        with writing(self.name):
            if not self._open:
                file = self._output.open() if self._output else standard_output()
                self._open = file, FileEncoder(self._encoding, file)
            file, encoder = self._open
            encoder.write(pcm)
            file.flush()
        self.seconds += len(pcm) / SAMPLE_BYTES / SAMPLE_RATE / self._encoding.speed
        total = max(self._expected, 1.02 * self.seconds)  # The true length is known only at the end.
        self._bar.update(self._task, description=f"{self.length} spoken", completed=self.seconds, total=total)

    @property
    def length(self) -> str:
        minutes, seconds = divmod(round(self.seconds), 60)
        return f"{minutes} min {seconds} s" if minutes else f"{self.seconds:.1f} s"
