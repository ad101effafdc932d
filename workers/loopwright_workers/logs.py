"""The log of `serve` and `worker`: one line for each event, as text or JSON, on standard error."""

import json
import logging
import os
import re
from datetime import UTC, datetime
from typing import Final

FORMAT_VARIABLE: Final = "LOOPWRIGHT_LOG_FORMAT"

_STANDARD_FIELDS: Final = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_SECRETS: Final = re.compile(
    r"(?P<user>://[^\s:/@]*:)\S+(?=@)|(?P<named>password=|lwsecret1:|\blw_[0-9a-f]{12}_)[^\s&'\"]+", re.IGNORECASE
)


def configure() -> None:
    """The format comes from the environment, so that a server's workers write as it does."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines() if os.environ.get(FORMAT_VARIABLE) == "json" else TextLines())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("loopwright").setLevel(logging.INFO)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _redact(record.getMessage()),
            **_extras(record),
        }
        if record.exc_info:
            event["traceback"] = _redact(self.formatException(record.exc_info))
        return json.dumps(event)


class TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extras = "".join(f" {name}={value}" for name, value in _extras(record).items())
        line = f"{self.formatTime(record)} {_redact(record.getMessage().strip())}{extras}"
        # A user's text may not start a line of its own, nor command the terminal.
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        return f"{line}\n{_redact(self.formatException(record.exc_info))}" if record.exc_info else line


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {
        name: value if isinstance(value, int | float) else _redact(str(value))
        for name, value in vars(record).items()
        if name not in _STANDARD_FIELDS and value is not None
    }


def _redact(text: str) -> str:
    """Our own messages hold no secret, but those of libraries pass through here too."""
    return _SECRETS.sub(r"\g<user>\g<named>***", text)
