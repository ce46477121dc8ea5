"""Show the progress of long work before training, such as tokenising or downloading."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from vbtrain.errors import FROM_ANY_RANK

log = logging.getLogger(__name__)

_LINE_SECONDS = 10.0


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows how much is done: as a bar on a terminal, and as an occasional log line elsewhere."""
    console = Console(stderr=True)
    logged_at = time.monotonic()
    options: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(console=console, transient=True, disable=not console.is_terminal, **options) as bar:
        task = bar.add_task(escape(title), total=total)

        def show(done: float) -> None:
            nonlocal logged_at
            bar.update(task, completed=done, refresh=True)
            if not console.is_terminal and time.monotonic() - logged_at > _LINE_SECONDS:
                logged_at = time.monotonic()
                log.info(f"{title}: {done / total:.0%}.", extra=FROM_ANY_RANK)

        yield show
