"""Progress bars on stderr for first-use downloads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_BAR_WIDTH = 24

# All live displays on stderr share this console, so that Rich stacks them instead of garbling them.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


@dataclass
class DownloadProgress:
    title: str
    completed_bytes: int = 0
    total_bytes: int | None = None

    def __rich__(self) -> RenderableType:
        row = Table.grid(padding=(0, 1))
        amount = f"{decimal(self.completed_bytes)} of {decimal(self.total_bytes)}" if self.total_bytes else ""
        row.add_row(
            Text(self.title), ProgressBar(self.total_bytes, self.completed_bytes, width=_BAR_WIDTH), Text(amount, "dim")
        )
        return row


@contextmanager
def show_progress(title: str) -> Iterator[DownloadProgress]:
    """Show a progress bar while the block runs. If stderr is not a terminal, print only `title`."""
    progress = DownloadProgress(title)
    if not console.is_terminal:
        console.print(f"{title}...", soft_wrap=True)
        yield progress
        return
    with Live(progress, console=console, transient=True, redirect_stdout=False, redirect_stderr=False):
        yield progress
