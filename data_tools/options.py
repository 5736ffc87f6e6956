"""Settings are frozen dataclasses. The command line makes a flag of each field."""

from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any

from data_tools.errors import DaniError


def option(default: Any, help: str) -> Any:
    """Return a dataclass field with a default and the help text of its flag."""
    return field(default=default, metadata={"help": help})


def convert_to_tuple(name: str, value: Any, convert_item: Callable[[Any], Any] = lambda item: item) -> tuple[Any, ...]:
    """Convert the setting `name` to a tuple. `value` is an iterable, a single item or None.

    Example:
        >>> convert_to_tuple("years", 5, float), convert_to_tuple("what_if", "AD", str)
        ((5.0,), ('AD',))
    """
    if value is None:
        return ()
    is_single_item = isinstance(value, str) or not isinstance(value, Iterable)
    try:
        return tuple(map(convert_item, [value] if is_single_item else value))
    except TypeError, ValueError:
        expected = "a number" if convert_item is float else "one item"
        raise DaniError(f"{name} takes {expected} or a list of them. Received: {value!r}.") from None
