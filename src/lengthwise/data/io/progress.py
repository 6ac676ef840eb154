"""The progress bar of everything that goes through a whole corpus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar on standard error, shown on a terminal or in a notebook."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    # Without ipywidgets, rich gives a warning in a notebook and draws nothing.
    is_hidden = not (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=is_hidden) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda count: bar.advance(task, count)
