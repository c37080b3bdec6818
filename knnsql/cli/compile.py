"""The command that compiles the kernels beforehand."""

from knnsql.cli.command import Run, command, log
from knnsql.errors import counted
lazy from knnsql.native import prepare


@command("knnsql compile --quiet")
def compile(run: Run) -> None:
    """Compile the common kernels for this processor.

    A wheel has them for most processors already. Run this once in an editable install, or when you build an image.
    """
    log.info("Compiling. This takes up to a minute.")
    log.info("Compiled %s. The others were there already.", counted(prepare.for_this_processor(), "kernel"))
