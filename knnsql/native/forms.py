"""A form is what one piece of machine code is compiled for: a kernel, its arguments' types, and any fixed values."""

import json
from typing import Any, NamedTuple

import numpy as np

# As JSON has it: "int", "float" or "bool"; an array such as "float32 2 C"; or a NamedTuple's class and then its fields.
type Type = str | list[Any]


class Form(NamedTuple):
    kernel: str  # as module:function
    fixed: list[int] | None  # the fields of the last argument, if they are constants of this code
    arguments: list[Type]

    @property
    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @property
    def general(self) -> Form:
        """The form that serves any values of the last argument, a little more slowly."""
        return self._replace(fixed=None)


def type_of(value: Any) -> Type:
    if isinstance(value, np.ndarray) and value.dtype.isnative:
        return f"{value.dtype} {value.ndim} {'C' if value.flags.c_contiguous else 'A'}"
    if isinstance(value, tuple):
        return [f"{type(value).__module__}:{type(value).__name__}", *map(type_of, value)]
    for name, kinds in (("bool", bool | np.bool_), ("int", int | np.integer), ("float", float)):
        if isinstance(value, kinds):
            return name
    raise TypeError(f"A kernel takes arrays, numbers and NamedTuples of those, but was given {value!r}.")
