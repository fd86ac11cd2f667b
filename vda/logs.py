"""Console logging and progress bars."""

import logging
import sys

from tqdm import tqdm

# Seconds between redraws of a progress bar. In a log file, every redraw adds a line.
TERMINAL_REFRESH_INTERVAL = 0.2
FILE_REFRESH_INTERVAL = 20
MAX_REFRESH_INTERVAL = 60


class _ConsoleHandler(logging.Handler):
    """Writes records to stderr through tqdm, so that they appear above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def log_to_console(quiet: bool = False) -> None:
    """Show the `vda` logger's messages and progress bars on stderr. If `quiet`, only errors."""
    logger = logging.getLogger("vda")
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.ERROR if quiet else logging.INFO)


def create_progress_bar(description: str, unit: str, total: int | None, initial: int = 0) -> tqdm:
    """Return a progress bar that is visible only if the `vda` logger shows INFO messages.

    Args:
        description: The label before the bar.
        unit: The name of one item, such as "frame".
        total: The number of items, or None if it is unknown.
        initial: The number of items already completed.
    """
    return tqdm(
        desc=description,
        unit=unit,
        total=total,
        initial=initial,
        disable=not logging.getLogger("vda").isEnabledFor(logging.INFO),
        mininterval=TERMINAL_REFRESH_INTERVAL if sys.stderr.isatty() else FILE_REFRESH_INTERVAL,
        maxinterval=MAX_REFRESH_INTERVAL,
        dynamic_ncols=True,
    )
