"""The Typer app: its commands, the layout of its help, and how a failure ends."""

import os
import sys
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from knnsql import __version__
from knnsql.cli import printing, signals
from knnsql.cli.compile import compile
from knnsql.cli.drift import drift
from knnsql.cli.evaluate import evaluate, report, tune
from knnsql.cli.explain import explain
from knnsql.cli.manage import drop, fit, freeze, load, models, use
from knnsql.cli.neighbors import clusters, impute, join, outliers
from knnsql.cli.query import query
from knnsql.cli.score import score
from knnsql.cli.serve import serve
from knnsql.cli.shell import shell

_IN_ORDER = (
    query, shell, load, fit, score, drift, join, clusters, outliers, impute, evaluate, tune, explain, report,
    models, use, freeze, drop, serve, compile,
)  # fmt: skip
COMMANDS = {command.__name__: command for command in _IN_ORDER}


def sections(command: Any, context: Any) -> dict[str, dict[str, str]]:
    """Each heading of a command's help, with its flags and their meanings."""
    found: dict[str, dict[str, str]] = {"Arguments": {}, "Options": {}}
    for parameter in command.get_params(context):
        flag, meaning = parameter.get_help_record(context)
        if parameter.param_type_name == "argument":
            found["Arguments"][parameter.metavar] = meaning  # Without the Python type that Typer puts after it.
        else:
            found.setdefault(parameter.rich_help_panel or "Options", {})[flag] = meaning
    return {heading: rows for heading, rows in found.items() if rows}


def _process_value(parameter: Any, context: Any, value: Any) -> Any:
    """Typer imports pydantic to convert any value, which takes 160 ms. Text and defaults need no conversion."""
    kind = parameter.type_descriptor
    if parameter.value_is_missing(value):
        if not parameter.required:
            return None
    elif kind.item_type is str or value in (parameter.default, *(kind.choices or ())):
        return list(value) if kind.is_variadic else value
    try:
        return type(parameter).process_value(parameter, context, value)
    except typer.BadParameter as error:  # pydantic's words leave out the value
        error.message = error.message.removeprefix("Value error, ").replace("Input should", f"{value!r} should")
        raise


class _Overrides:
    """What the group and its commands both do otherwise than Typer."""

    epilog: str | None

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            parameter.process_value = partial(_process_value, parameter)
        return parameters

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        """Show the epilog as an example under the description, with its lines as written so that it can be pasted."""
        super().format_help_text(ctx, formatter)  # type: ignore[misc]
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in (self.epilog or "").splitlines()))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        pass


class _Group(_Overrides, TyperGroup):
    pass


class _Command(_Overrides, TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (one for one in self.params if one.param_type_name == "argument")
        return ["[OPTIONS]", *(f"{one.metavar}" if one.required else f"[{one.metavar}]" for one in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in sections(self, ctx).items():
            with formatter.section(heading):
                formatter.write_dl(list(rows.items()))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"knnsql {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Exact k-nearest-neighbour classification and regression in DuckDB SQL."""


def build(names: Iterable[str]) -> typer.Typer:
    """An app with these commands."""
    app = typer.Typer(
        cls=_Group,
        callback=_top,
        epilog=query.example,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name in names:
        app.command(name, cls=_Command, epilog=COMMANDS[name].example)(COMMANDS[name])
    return app


def run_command(arguments: list[str]) -> None:
    """Run a command line, and raise SystemExit with its status."""
    asked = COMMANDS.keys() & arguments[:1]  # Typer would take longer to set up every command.
    try:
        try:
            build(asked or COMMANDS)(arguments, prog_name="knnsql")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python flushes once more on its way out, so point that at nothing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if signals.asked() or os.environ.get("KNNSQL_DEBUG"):
            raise
        printing.complain(error)
        sys.exit(1)
