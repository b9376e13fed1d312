"""Logs go to standard error as JSON lines, or as plain lines on a terminal. They never contain a module's text."""

import logging
import os
import sys

import structlog
from structlog.typing import Processor

from passlens.compiler.api import InputError

_LEVELS = ("debug", "info", "warning", "error")


def start_logging(default_level: str = "warning") -> None:
    """Configure logging at the level in PASSLENS_LOG, or else at `default_level`."""
    level = (os.environ.get("PASSLENS_LOG") or default_level).lower()
    if level not in _LEVELS:
        raise InputError(f"PASSLENS_LOG must be one of {', '.join(_LEVELS)}, not '{level}'")
    common_processors: list[Processor] = [structlog.stdlib.add_log_level, structlog.processors.TimeStamper("iso")]
    formatter = structlog.stdlib.ProcessorFormatter
    # A plain traceback, since a rich one would print local variables, which contain users' modules.
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    processors: list[Processor] = [formatter.remove_processors_meta, structlog.processors.format_exc_info, renderer]
    handler.setFormatter(formatter(processors=processors, foreign_pre_chain=common_processors))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("passlens").setLevel(level.upper())
    structlog.configure(
        [structlog.stdlib.filter_by_level, *common_processors, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )
