"""Metrics and exact search: arrays in, neighbours out. No DuckDB, no Arrow, no labels."""
