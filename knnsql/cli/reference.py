"""Prints the reference page of the command line: python -m knnsql.cli.reference > docs/cli-reference.md"""

from typing import Any

import typer

from knnsql.cli.app import COMMANDS, build, sections

_TOP = """\
# Command reference

Every command and flag, as `knnsql COMMAND --help` lists them. [The command line](cli.md) shows them at work.
This page is written by `python -m knnsql.cli.reference > docs/cli-reference.md`."""


def page() -> str:
    """The whole page, with the groups of flags that several commands share listed once at the end."""
    group: Any = typer.main.get_command(build(COMMANDS))
    parts = [_TOP]
    shared: dict[str, dict[str, str]] = {}
    for name, command in group.commands.items():
        context = typer.Context(command, info_name=f"knnsql {name}")
        usage = " ".join(["knnsql", name, *command.collect_usage_pieces(context)])
        parts += [f"## knnsql {name}", command.help, f"```text\n{usage}\n\n{command.epilog}\n```"]
        groups = sections(command, context)
        own = groups.pop("Arguments", {}) | groups.pop("Options")
        del own["--help"]
        parts.append(_table(own))
        for heading, rows in groups.items():
            shared.setdefault(heading, {}).update(rows)
        if groups:
            links = (f"[{heading.lower()}](#{heading.lower().replace(' ', '-')})" for heading in groups)
            parts.append(f"It also takes the {' and the '.join(links)}.")
    for heading, rows in shared.items():
        parts += [f"## {heading}", _table(rows)]
    return "\n\n".join(parts) + "\n"


def _table(rows: dict[str, str]) -> str:
    cells = ((f"`{flag}`", " ".join(text.split())) for flag, text in rows.items())
    lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells)
    return "\n".join(["| flag | meaning |", "|---|---|", *lines])


if __name__ == "__main__":
    print(page(), end="")
