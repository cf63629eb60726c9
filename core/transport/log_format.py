"""The form and the level of the log, which a process takes from its environment and so passes on to its children."""

import json
import logging
import os
from datetime import UTC, datetime


class LogFormatter(logging.Formatter):
    """TERCET_LOG_FORMAT is text or json in all of a server's processes, and unset where a person watches."""

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        style = os.environ.get("TERCET_LOG_FORMAT")
        if not style:
            return f"tercet: {message}"
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if style != "json":
            return f"{time} {record.levelname} {message}"
        entry = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
        return json.dumps(entry | getattr(record, "fields", {}))


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler])
    level = os.environ.get("TERCET_LOG_LEVEL", "").upper()
    usual = "INFO" if os.environ.get("TERCET_LOG_FORMAT") else "WARNING"
    logging.getLogger("tercet").setLevel(level or usual)
    logging.getLogger("tercet.checkpoints.progress").setLevel(level or "INFO")
