"""Clients' queries of PostgreSQL's catalog, rewritten for DuckDB."""


def rewritten(text: str) -> str:
    return text
