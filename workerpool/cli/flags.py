"""Flags and environment variables from the fields of a settings struct."""

import argparse
import functools
import os
import re
from collections.abc import Collection, Iterator
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import inspect

from workerpool.errors import SetupError
from workerpool.settings import convert_flags

S = TypeVar("S", bound=msgspec.Struct)


class Parser(argparse.ArgumentParser):
    """A mistake is a SetupError. So is a second value for a flag that takes one, where argparse keeps the last."""

    def __init__(self, *args: Any, values: dict[str, object] | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.values = {} if values is None else values
        for name in None, "store":
            self.register("action", name, _StoreOnce)

    def add_subparsers(self, **options: Any) -> Any:
        # Each parses into a namespace of its own, which then overwrites this parser's.
        subparser: Any = functools.partial(Parser, values=self.values)
        return super().add_subparsers(parser_class=subparser, **options)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}; see `{self.prog} --help`")


class _StoreOnce(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        assert isinstance(parser, Parser)
        if flag and parser.values.setdefault(self.dest, value) != value:
            parser.error(f"{flag} is given twice, with different values; give it once")
        setattr(args, self.dest, value)


def variable_of(name: str) -> str:
    return f"WORKERPOOL_{name.upper()}"


def add_flags(
    parser: argparse.ArgumentParser, struct: type[msgspec.Struct], title: str | None = None, skip: Collection[str] = ()
) -> None:
    """One flag a field. The parsed arguments hold only the flags that were given, still as text."""
    group = parser.add_argument_group(title) if title else parser
    for field in _fields(struct, skip):
        kind = _bare(field.type)
        how: dict[str, Any] = {"dest": field.name, "default": argparse.SUPPRESS}
        if isinstance(kind, inspect.BoolType):
            how["action"] = "store_true"
        else:
            how["action"] = "append" if isinstance(kind, inspect.CollectionType) else "store"
            how["metavar"] = _metavar(kind)
        group.add_argument(f"--{field.name}", help=_help(field).replace("%", "%%"), **how)
        if "_" in field.name:
            group.add_argument(f"--{field.name.replace('_', '-')}", help=argparse.SUPPRESS, **how)


def given(args: argparse.Namespace, name: str) -> Any:
    """A flag wins over its variable, and an empty variable is unset."""
    variable = os.environ.get(variable_of(name), "")
    if name == "port" and re.match(r"(tcp|udp|sctp)://", variable):  # Kubernetes, for a service named workerpool.
        variable = ""
    return getattr(args, name, variable or None)


def refuse_flags(args: argparse.Namespace, struct: type[msgspec.Struct], why: str, skip: Collection[str] = ()) -> None:
    """A flag that would have no effect is a mistake. A variable is not: it may be there for another command."""
    for field in _fields(struct, skip):
        if hasattr(args, field.name):
            raise SetupError(f"--{field.name} {why}")


def settings_from(args: argparse.Namespace, struct: type[S], skip: Collection[str] = ()) -> S:
    """Raises SetupError for a bad value."""
    values: dict[str, Any] = {}
    for field in _fields(struct, skip):
        if (value := given(args, field.name)) is None:
            continue
        if isinstance(_bare(field.type), inspect.CollectionType):
            value = [value] if isinstance(value, str) else value
            if _splits_at_commas(field):
                value = [item.strip() for item in ",".join(value).split(",") if item.strip()]
        values[field.name] = value
    try:
        return convert_flags(values, struct)
    except SetupError as error:
        if error.param in values and not hasattr(args, error.param):
            raise SetupError(f"{error.message} (set by {variable_of(error.param)})") from None
        raise


def changed_flags(settings: msgspec.Struct) -> Iterator[str]:
    """The inverse of `settings_from`: a flag for each value that is not its default."""
    for field in msgspec.structs.fields(settings):
        value = getattr(settings, field.name)
        if value is True:
            yield f"--{field.name}"
        elif value != field.default:
            yield f"--{field.name}={','.join(value) if isinstance(value, tuple) else value}"


def described(struct: type[msgspec.Struct]) -> dict[str, str]:
    """Each flag and its help, for the reference page."""
    return {f"--{field.name}": _help(field) for field in _fields(struct, skip=())}


def _fields(struct: type[msgspec.Struct], skip: Collection[str]) -> list[inspect.Field]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    return [field for field in info.fields if field.name not in skip]


def _bare(kind: inspect.Type) -> inspect.Type:
    """Without its description, and without `| None`."""
    if isinstance(kind, inspect.Metadata):
        return _bare(kind.type)
    if isinstance(kind, inspect.UnionType):
        return _bare(next(option for option in kind.types if not isinstance(option, inspect.NoneType)))
    return kind


def _splits_at_commas(field: inspect.Field) -> bool:
    extra = field.type.extra if isinstance(field.type, inspect.Metadata) else None
    return bool((extra or {}).get("commas", True))


def _metavar(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return "|".join(map(str, kind.values))
    return {inspect.IntType: "N", inspect.FloatType: "X"}.get(type(kind), "VALUE")


def _help(field: inspect.Field) -> str:
    schema = field.type.extra_json_schema if isinstance(field.type, inspect.Metadata) else None
    text: str = (schema or {}).get("description", "")
    shown = isinstance(field.default, str | int | float) and not isinstance(field.default, bool)
    return f"{text} Default: {field.default}." if shown and "Default:" not in text else text
