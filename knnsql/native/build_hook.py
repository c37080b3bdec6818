"""Hatch's hook that puts the common kernels in a wheel. If it fails, the wheel still works, and compiles as it goes."""

import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShipKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = Path(tempfile.mkdtemp())
        if version == "editable":  # Any edit would outdate them.
            return
        sys.path.insert(0, self.root)
        try:
            import_module("knnsql.native.prepare").for_a_wheel(self.folder)
        except Exception as error:
            self.app.display_warning(f"Some of knnsql's kernels will be compiled when they are first used. {error}")
        build_data["force_include"][str(self.folder)] = "knnsql/native/shipped"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.folder)

    def dependencies(self) -> list[str]:
        """Kernels' modules import these."""
        needed = ("numba", "numpy", "pyarrow")
        return [one for one in self.metadata.core.dependencies if one.startswith(needed)]
