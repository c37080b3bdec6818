"""Runs a shell example. Most of a small command's time goes on imports, so knnsql is forked with those made."""

import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import tempfile

from knnsql import cli

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "knnsql.api", "knnsql.batch.job", "knnsql.cli.app"])
# A command with no redirection, variable or wildcard.
PLAIN = re.compile(r"""knnsql( +([\w./,:=-]|'[^']*'|"[^"$`\\]*")+)+""")


def _as_command(arguments, output):
    with open(output, "a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv = arguments
    cli.main()


def run_shell(script):
    """What the script prints on either stream. It must succeed."""
    lines = script.replace("\\\n", " ").splitlines()
    if not all(map(PLAIN.fullmatch, lines)):
        run = subprocess.run(["bash", "-e", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert run.returncode == 0, script + run.stdout
        return run.stdout
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as output:
        for line in lines:
            process = FORKS.Process(target=_as_command, args=(shlex.split(line), output.name))
            process.start()
            process.join()
            assert process.exitcode == 0, script + output.read()
        return output.read()
