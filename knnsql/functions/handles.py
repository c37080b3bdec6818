"""SQL knows Python objects by number. The numbers are random, so that no client of a service can guess another's."""

import secrets
import weakref
from typing import Any

from knnsql.errors import Error

_objects: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(thing: object) -> int:
    """The handle lasts for as long as something else holds the object."""
    number = secrets.randbits(60)
    _objects[number] = thing
    return number


def lookup_handle(number: int) -> Any:
    try:
        return _objects[number]
    except KeyError:
        raise Error("This statement outlived its connection or transaction. Run it again.") from None
