"""The progress bar of long runs."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Inside, standard error has a bar. Yields the function that sets how many samples have ended."""
    # A program that only calls the ops need not wait for this import.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True, quiet=not shown)
    with Progress(*columns, console=console, redirect_stdout=False, disable=not shown) as bar:
        task = bar.add_task("Generating", total=total)
        yield lambda ended: bar.update(task, completed=ended)
