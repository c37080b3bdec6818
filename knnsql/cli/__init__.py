"""The command line: thin Typer commands, each imported only when it is asked for."""

import gc
import os
import sys

from knnsql.cli import signals

# Each command is the function of its name in its module, made with `common.command`. Help lists them in this order.
COMMANDS = {
    "query": "knnsql.cli.query",
    "shell": "knnsql.cli.shell",
    "load": "knnsql.cli.manage",
    "fit": "knnsql.cli.manage",
    "score": "knnsql.cli.score",
    "join": "knnsql.cli.neighbors",
    "outliers": "knnsql.cli.neighbors",
    "impute": "knnsql.cli.neighbors",
    "evaluate": "knnsql.cli.evaluate",
    "tune": "knnsql.cli.evaluate",
    "explain": "knnsql.cli.explain",
    "report": "knnsql.cli.evaluate",
    "models": "knnsql.cli.manage",
    "use": "knnsql.cli.manage",
    "drop": "knnsql.cli.manage",
    "serve": "knnsql.cli.serve",
}


def main() -> None:
    """Run the command that the process was started with, and exit with its status."""
    with signals.ending_on_signals():
        try:
            from knnsql.cli.app import build

            asked = {name: COMMANDS[name] for name in sys.argv[1:2] if name in COMMANDS}
            try:
                build(asked or COMMANDS)(prog_name="knnsql")
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            # The reader has gone, as `head` does. Python flushes once more on its way out, so point that at nothing.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except Exception as error:
            if signals.asked() or os.environ.get("KNNSQL_DEBUG"):
                raise
            from knnsql.cli.printing import complain

            complain(error)
            sys.exit(1)
        finally:
            gc.freeze()  # Spares the exit a sweep of every object that the imports made.
