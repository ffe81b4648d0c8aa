"""Logs: a JSON object a line, or plain lines on a terminal."""

import logging
import sys

import structlog


def log_to_stderr() -> None:
    """Whatever a record has in `extra` becomes a field."""
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.stdlib.add_log_level,
            structlog.stdlib.ExtraAdder(),
            structlog.processors.format_exc_info,  # with no local variables, which may be audio
        ],
        processor=(
            structlog.dev.ConsoleRenderer(timestamp_key="time", sort_keys=False)
            if sys.stderr.isatty()
            else structlog.processors.JSONRenderer()
        ),
    )
    (handler := logging.StreamHandler()).setFormatter(formatter)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("aioice").setLevel(logging.WARNING)  # it logs every check, with addresses
