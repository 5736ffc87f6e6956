"""absl flags generated from settings dataclasses, so that each default and help text is written once."""

import dataclasses
import textwrap
import types
import typing
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from absl import flags

from data_tools.errors import DaniError

_DEFINE_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}
# Repeating one of these flags extends its list. Replacing the list would silently restore an excluded scan.
_REPEATABLE_FLAGS = ("exclude",)
_define_repeatable_flag = partial(flags.DEFINE_multi, flags.ListParser(), flags.ListSerializer(","))


def _get_field_types(settings_class: type, field_names: Sequence[str]) -> dict[str, Any]:
    """Return the type, without `| None`, of each of `field_names`, or of every field if that is empty."""
    hints = typing.get_type_hints(settings_class)
    return {
        name: hints[name].__args__[0] if isinstance(hints[name], types.UnionType) else hints[name]
        for name in field_names or [field.name for field in dataclasses.fields(settings_class)]
    }


def define_flags(flag_values: flags.FlagValues, settings_class: type, field_names: Sequence[str] = ()) -> None:
    """Define a flag for each of `field_names` of `settings_class`, by default for every field."""
    fields = {field.name: field for field in dataclasses.fields(settings_class)}
    for name, field_type in _get_field_types(settings_class, field_names).items():
        default = fields[name].default
        default = ",".join(f"{item:g}" for item in default) or None if isinstance(default, tuple) else default
        define_flag = _DEFINE_FUNCTIONS[typing.get_origin(field_type) or field_type]
        if name in _REPEATABLE_FLAGS:
            define_flag = _define_repeatable_flag
        define_flag(name, default, fields[name].metadata["help"], flag_values=flag_values)


def format_help(flag_values: flags.FlagValues) -> str:
    lines = []
    for flag in (flag_values[name] for name in flag_values):
        default = "" if flag.default is None else f" Default: {str(flag.default_unparsed).lower()}."
        lines.append(f"  --{'[no]' * flag.boolean}{flag.name}")
        lines.append(textwrap.fill(flag.help + default, 100, initial_indent=" " * 6, subsequent_indent=" " * 6))
    return "\n".join(lines)


def parse_flags(flag_values: flags.FlagValues, argv: list[str]) -> None:
    """Parse `argv` into `flag_values`. An invalid flag or a positional argument raises `DaniError`."""
    try:
        _, *positional = flag_values(["dani", *argv])
    except flags.Error as error:
        raise DaniError(str(error).rstrip(".") + ".") from error
    if positional:
        raise DaniError(
            f"Unexpected argument {positional[0]!r}. Flags take the form --name=value, lists have no spaces."
        )


def get_flag_values(
    flag_values: flags.FlagValues, settings_class: type, field_names: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the values of those fields of `settings_class`, or of its `field_names`, that were set by a flag."""
    field_values = {}
    for name, field_type in _get_field_types(settings_class, field_names).items():
        if flag_values[name].present:
            value: Any = flag_values[name].value
            if name in _REPEATABLE_FLAGS:
                value = [item for items in value for item in items]
            if typing.get_origin(field_type) is tuple:
                try:
                    value = tuple(map(field_type.__args__[0], filter(None, value)))
                except ValueError:
                    raise DaniError(
                        f"--{name} takes numbers with commas between. Received: {','.join(value)}."
                    ) from None
            field_values[name] = value
    return field_values
