"""The SQL surface: UDFs, macros, registration and each connection's state."""
