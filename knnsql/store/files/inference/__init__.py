"""Typing text: the `shapes` of the cells show a file's `conventions`, and both decide its `columns` and `dates`."""
