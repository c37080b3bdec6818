"""The command line. `app` lists the commands, and `command` says how one is written."""

import gc
import sys

from knnsql.cli import signals

# Lazy, so that a Ctrl-C during the imports is handled like any other.
lazy from knnsql.cli.app import run_command


def main() -> None:
    """Run the command that the process was started with, and exit with its status."""
    gc.set_threshold(100_000)  # The imports make many objects, and no garbage.
    with signals.ending_on_signals():
        try:
            run_command(sys.argv[1:])
        finally:
            gc.freeze()  # Spares the exit a sweep of every object that the imports made.
