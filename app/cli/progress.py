"""A progress bar that appears only after a delay."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, override

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.5
_PROGRESS_LOGGER = logging.getLogger("passlens.progress")


class _DelayedProgressBar(logging.Handler):
    """Also shows the records of `_PROGRESS_LOGGER`, which report on work within one step."""

    def __init__(self, description: str) -> None:
        super().__init__()
        self._state: tuple[str, int, int | None] = description, 0, None
        self._progress: Progress | None = None

    def show_bar(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn("{task.description:<28}", markup=False), BarColumn(), TimeElapsedColumn()
        progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        progress.add_task("", total=None)
        self._progress = progress
        self.update_bar(*self._state)
        progress.start()

    def update_bar(self, description: str, completed: int, total: int | None) -> None:
        self._state = description, completed, total
        if self._progress:
            self._progress.update(self._progress.task_ids[0], description=description, completed=completed, total=total)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.update_bar(record.getMessage(), *self._state[1:])

    def hide_bar(self) -> None:
        if self._progress:
            self._progress.stop()


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield a function `update(description, completed, total)`. The bar is shown only if stderr is a terminal."""
    bar = _DelayedProgressBar(description)
    timer = threading.Timer(_DELAY_SECONDS, bar.show_bar)
    if sys.stderr.isatty():
        timer.start()
        _PROGRESS_LOGGER.setLevel(logging.INFO)
        _PROGRESS_LOGGER.addHandler(bar)
    try:
        yield bar.update_bar
    finally:
        _PROGRESS_LOGGER.removeHandler(bar)
        timer.cancel()
        if timer.is_alive():
            timer.join()
        bar.hide_bar()
