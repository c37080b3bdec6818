"""The Arrow Flight SQL protocol. Start at `server`."""
