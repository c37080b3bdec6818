"""PostgreSQL's wire protocol. The SQL is DuckDB's."""
