"""Running a command in the test's own process, which spares the imports. `programs.run` starts a real one."""

import io
import logging
import os
import sys
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest
from programs import environment

from knnsql.cli import app, signals


def run(*arguments, status=0, input="", **variables):
    """As `programs.run`. What a command sets up for its process is undone."""
    stdin, stdout, stderr = (io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8") for text in (input, "", ""))
    log = logging.getLogger("knnsql")
    level = log.level
    with (
        patch.multiple(sys, stdin=stdin, stdout=stdout, __stdout__=stdout, stderr=stderr),
        patch.multiple(log, handlers=log.handlers, propagate=log.propagate),
        patch.dict(os.environ, environment(**variables), clear=True),
        patch.object(signals, "interrupters", []),
        pytest.raises(SystemExit) as ended,
    ):
        app.run_command(list(map(str, arguments)))
    log.setLevel(level)
    printed = (stream.detach().getvalue().decode() for stream in (stdout, stderr))
    done = CompletedProcess(arguments, ended.value.code, *printed)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    return done
