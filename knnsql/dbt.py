"""A dbt-duckdb plugin. List `module: knnsql.dbt` under `plugins` in a profile, and models can call knn functions."""

from typing import Any

from duckdb import DuckDBPyConnection
lazy from dbt.adapters.duckdb.plugins import BasePlugin

from knnsql import api
from knnsql.errors import require
from knnsql.metric_files import register_metrics

require("dbt.adapters.duckdb", "dbt")


class Plugin(BasePlugin):
    """Registers knnsql on each cursor that dbt opens. Its one setting, `metrics`, names a Python file of metrics."""

    def initialize(self, plugin_config: dict[str, Any]) -> None:
        self._metrics = plugin_config.get("metrics")

    def configure_connection(self, conn: DuckDBPyConnection) -> None:
        api.register(conn)
        if self._metrics:
            register_metrics(conn, self._metrics)

    def configure_cursor(self, cursor: DuckDBPyConnection) -> None:
        api.register(cursor)
