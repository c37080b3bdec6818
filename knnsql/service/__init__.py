"""The Arrow Flight SQL server."""
