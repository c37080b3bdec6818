"""A module to open each format, and `header` and `extra_rows` for the layout of text files and sheets."""
