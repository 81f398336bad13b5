"""The progress bar of a long command."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn


def progress_bar(*figures: ProgressColumn) -> Progress:
    """A description, a bar and these columns, on standard error. It shows only on a terminal, and is erased after."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        *figures,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
        refresh_per_second=4,
    )
