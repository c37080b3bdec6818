"""The Typer app, and how its help is laid out."""

from collections.abc import Mapping
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from knnsql import __version__

EXAMPLE = """\
knnsql query "SELECT *, knn_classify(age, income, 3) AS overdue FROM applicants" \\
  --train data/borrowers.csv --label overdue --table applicants=data/applicants.csv"""


def sections(command: Any, context: Any) -> dict[str, list[Any]]:
    """A command's parameters under their headings."""
    found: dict[str, list[Any]] = {"Arguments": [], "Options": []}
    for parameter in command.get_params(context):
        heading = "Arguments" if parameter.param_type_name == "argument" else parameter.rich_help_panel or "Options"
        if parameter.get_help_record(context):
            found.setdefault(heading, []).append(parameter)
    return {heading: parameters for heading, parameters in found.items() if parameters}


class _ExampleFirst:
    """Shows the epilog as an example under the description, with its lines as written so that it can be pasted."""

    epilog: str | None

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        super().format_help_text(ctx, formatter)  # type: ignore[misc]
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in (self.epilog or "").splitlines()))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        pass


class _Group(_ExampleFirst, TyperGroup):
    pass


class _Command(_ExampleFirst, TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, parameters in sections(self, ctx).items():
            with formatter.section(heading):
                formatter.write_dl([parameter.get_help_record(ctx) for parameter in parameters])


def _show_version(asked: bool) -> None:
    if asked:
        print(f"knnsql {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Exact k-nearest-neighbour classification and regression in DuckDB SQL."""


def build(commands: Mapping[str, str]) -> typer.Typer:
    """An app with the given commands, each named with its module."""
    app = typer.Typer(
        cls=_Group,
        callback=_top,
        epilog=EXAMPLE,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, module in commands.items():
        function = getattr(import_module(module), name)
        app.command(name, cls=_Command, epilog=function.example)(function)
    return app
