"""The two formats of the log."""

import json
import logging
import sys

import pytest

from loopwright_workers.logs import JsonLines, TextLines


def record(message, **extra):
    return logging.makeLogRecord({"name": "loopwright.worker", "levelname": "INFO", "msg": message, **extra})


def test_an_event_is_one_line_whatever_it_quotes():
    event = record("named %s", args=("a\nb\x1b[2J",), job="j1", attempt=2)
    assert TextLines().format(event).endswith(r" named a\nb\x1b[2J job=j1 attempt=2")
    (line,) = JsonLines().format(event).splitlines()
    document = json.loads(line)
    assert document.pop("time").endswith("+00:00")
    assert document == {
        "level": "info",
        "logger": "loopwright.worker",
        "message": "named a\nb\x1b[2J",
        "job": "j1",
        "attempt": 2,
    }


@pytest.mark.parametrize("formatter", [TextLines(), JsonLines()], ids=["text", "json"])
@pytest.mark.parametrize(
    "text",
    [
        "postgresql://user:hunter2@db/main",
        "postgresql://user:a@b/hunter2@db/main",
        "postgresql://db/main?password=hunter2&sslmode=require",
        "Bearer lw_0123456789ab_hunter2",
        "lwsecret1:hunter2",
    ],
)
def test_a_secret_is_hidden_wherever_it_is(formatter, text):
    try:
        raise ValueError(text)
    except ValueError:
        line = formatter.format(record(text, exc_info=sys.exc_info(), cause=text))
    assert "hunter2" not in line
    assert line.count("***") == 3
