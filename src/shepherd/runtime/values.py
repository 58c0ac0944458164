"""Arguments and results as typed JSON. A value is recorded only if it would come back the same."""

from __future__ import annotations

import inspect
import os
import re
import typing
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from shepherd.errors import InvalidValue
from shepherd.trace import codec

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_EXACT = (str, int, bool, type(None))


REFERENCE = "$handle"
_MARK = f"handle {os.urandom(8).hex()}"
"""In stored JSON a reference has the key REFERENCE, and a user's key like it gets one more dollar sign.
In memory a reference lies under this key instead, which no user's data has."""
_LIKE_A_REFERENCE = re.compile(r"\$+handle")


class Handle:
    """A task, tool or scope. It is recorded as a reference, which the context's `Handles` makes and follows."""

    def _reference(self, codec: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _restored(self, reference: Mapping[str, Any], codec: Any) -> Handle:
        """This, with whatever else its reference holds, such as a task's bound arguments."""
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        def validate(value: object) -> object:
            found = (
                handles.get().follow(value[_MARK]) if isinstance(value, dict) and _MARK in value else value
            )
            if not isinstance(found, cls):
                raise ValueError(f"expected a {cls.__name__}")
            return found

        return core_schema.no_info_plain_validator_function(
            validate,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(_refer, when_used="json"),
        )


class Handles(Protocol):
    def refer(self, value: Handle) -> dict[str, Any]: ...

    def follow(self, reference: dict[str, Any]) -> Handle: ...


handles: ContextVar[Handles] = ContextVar("handles")


def marked(reference: dict[str, Any]) -> dict[str, Any]:
    return {_MARK: reference}


def _refer(value: object) -> dict[str, Any]:
    if not isinstance(value, Handle):
        raise TypeError(f"{type(value).__name__} is not a JSON type")
    return marked(handles.get().refer(value))


def stored(data: Any) -> Any:
    """JSON as it is recorded. From a model's JSON, which has no marks, this makes data that cannot be a reference."""
    if type(data) is list:
        return [stored(item) for item in data]
    if type(data) is not dict:
        return data
    if _MARK in data:
        return data[_MARK]
    return {
        f"${key}" if _LIKE_A_REFERENCE.fullmatch(key) else key: stored(item) for key, item in data.items()
    }


def parsed(data: Any) -> Any:
    """The inverse of `stored`."""
    if type(data) is list:
        return [parsed(item) for item in data]
    if type(data) is not dict:
        return data
    if REFERENCE in data:
        return marked(data)
    return {key[1:] if _LIKE_A_REFERENCE.fullmatch(key) else key: parsed(item) for key, item in data.items()}


def revive(value: Any, table: Handles | None = None) -> Any:
    """Follow the marked references that no annotation asked for."""
    if type(value) is list:
        return [revive(item, table) for item in value]
    if type(value) is not dict:
        return value
    if _MARK in value:
        return (table or handles.get()).follow(value[_MARK])
    return {key: revive(item, table) for key, item in value.items()}


def _same(one: Any, other: Any) -> bool:
    """Equality, but a tuple may become a list, and objects without an `==` of their own are looked into."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if one == other or (one != one and other != other):
        return True
    return type(one) is type(other) and hasattr(one, "__dict__") and _same(vars(one), vars(other))


def _sort_sets(python: Any, data: Any) -> Any:
    """Put in order the lists that stand for sets, whose own order changes from one process to the next."""
    if isinstance(python, set | frozenset) and isinstance(data, list):
        return sorted(data, key=codec.encode)
    if isinstance(python, list | tuple) and isinstance(data, list):
        return list(map(_sort_sets, python, data))
    if isinstance(data, dict) and isinstance(python, dict):
        return dict(zip(data, map(_sort_sets, python.values(), data.values()), strict=True))
    if isinstance(data, dict) and not isinstance(python, Handle):
        return {name: _sort_sets(getattr(python, name, None), value) for name, value in data.items()}
    return data


class Type:
    """An annotation. `what` names its place, for error messages."""

    def __init__(self, annotation: Any, what: str) -> None:
        self.annotation = Any if annotation is inspect.Parameter.empty else annotation
        self.what = what
        self.schema: tuple[dict[str, Any], dict[str, Any]] | None = None
        """For a type whose class is in another process: its JSON schema, and the definitions that it uses."""

    @cached_property
    def _adapter(self) -> TypeAdapter[tuple[Any]]:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")
        try:
            # Inside a tuple, the configuration is accepted for dataclasses and models too.
            return TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]
        except (PydanticUserError, TypeError) as error:
            raise self._unrecordable(f"its type is {self._name}, which has no JSON form") from error

    @property
    def _name(self) -> str:
        return inspect.formatannotation(self.annotation)

    def _unrecordable(self, why: str) -> InvalidValue:
        return InvalidValue(
            f"{self.what} cannot be recorded: {why}.",
            hint="Use JSON types, bytes, dataclasses or pydantic models, and annotate it with its type.",
        )

    def _invalid(self, error: Any) -> InvalidValue:
        problems = "; ".join(
            f"{'.'.join(map(str, each['loc'][1:]))}: {each['msg']}".removeprefix(": ")
            for each in error.errors()[:5]
        )
        return InvalidValue(
            f"{self.what} is not a valid {self._name}: {problems}.", hint="Give a value of that type."
        )

    def check(self) -> None:
        """Raise unless values of this type can be recorded."""
        if self.annotation not in (*_EXACT, Any, None, list[str]):
            _ = self._adapter

    def _is_exact(self, value: object) -> bool:
        """Whether the value is its own JSON, which spares importing pydantic."""
        if type(value) is list and self.annotation == list[str]:
            return all(type(each) is str for each in value)
        return type(value) in _EXACT and self.annotation in (
            type(value),
            Any,
            value if value is None else Any,
        )

    def record(self, value: object) -> tuple[Any, Any]:
        """The value as JSON, and as it comes back from that."""
        if self._is_exact(value):
            return copy(value), copy(value)
        from pydantic import ValidationError

        try:
            valid = self._adapter.validate_python((value,))
        except ValidationError as error:
            raise self._invalid(error) from None
        try:
            text = self._adapter.dump_json(
                valid, fallback=_refer, round_trip=True, by_alias=True, warnings=False
            )
            data = stored(_sort_sets(valid[0], codec.decode(text)[0]))
            again = self.decode(data)
        except InvalidValue as error:
            raise self._unrecordable(f"it would not be valid when read back ({error})") from None
        except (ValueError, TypeError) as error:
            raise self._unrecordable(str(error.__cause__ or error)) from None
        if not _same(valid[0], again):
            raise self._unrecordable(f"{valid[0]!r:.80} would come back as {again!r:.80}")
        return data, again

    def decode(self, data: Any) -> Any:
        if self._is_exact(data):
            return copy(data)
        from pydantic import ValidationError

        try:
            return revive(self._adapter.validate_json(codec.encode([parsed(data)]))[0])
        except ValidationError as error:
            raise self._invalid(error) from None


def object_schema(fields: Mapping[str, Type], required: list[str]) -> dict[str, Any]:
    """The JSON schema of an object with these fields."""
    given = {name: kind.schema for name, kind in fields.items() if kind.schema}
    if not given and all(kind.annotation is str for kind in fields.values()):  # Spares importing pydantic.
        return {
            "type": "object",
            "properties": {name: {"type": "string"} for name in fields},
            "required": required,
        }
    if given:
        used = {key: value for _, definitions in given.values() for key, value in definitions.items()}
        known = {name: schema for name, (schema, _) in given.items()}
        return {
            "type": "object",
            "properties": known,
            "required": required,
            **({"$defs": used} if used else {}),
        }
    from pydantic import PydanticUserError, TypeAdapter

    try:
        schemas, shared = TypeAdapter.json_schemas(
            [(name, "validation", kind._adapter) for name, kind in fields.items()]
        )
    except PydanticUserError as error:
        places = ", ".join(kind.what for kind in fields.values())
        raise InvalidValue(
            f"A model cannot be asked for one of: {places}.", hint="Use JSON types."
        ) from error
    properties = {name: schemas[name, "validation"]["prefixItems"][0] for name in fields}
    return {"type": "object", "properties": properties, "required": required, **shared}


class Signature:
    """A function's parameters and result, with their types."""

    def __init__(self, function: Callable[..., Any], local_names: Mapping[str, Any]) -> None:
        self.name = function.__name__
        self._signature = inspect.signature(function)
        try:
            hints = typing.get_type_hints(function, localns=dict(local_names), include_extras=True)
        except NameError as error:
            raise InvalidValue(
                f"The annotations of {self.name} cannot be read: {error}.",
                hint="Import that name at run time.",
            ) from None
        self.parameters: dict[str, Type] = {}
        for name, parameter in self._signature.parameters.items():
            hint = hints.get(name, Any)
            if parameter.kind is parameter.VAR_POSITIONAL:
                hint = tuple[hint, ...]  # type: ignore[valid-type]
            elif parameter.kind is parameter.VAR_KEYWORD:
                hint = dict[str, hint]  # type: ignore[valid-type]
            elif parameter.default is None:
                hint = hint | None
            self.parameters[name] = Type(hint, f"The argument {name} of {self.name}")
        self.result = Type(hints.get("return", Any), f"The result of {self.name}")
        self.result.check()
        self._is_plain = all(
            each.kind is each.POSITIONAL_OR_KEYWORD for each in self._signature.parameters.values()
        )

    @property
    def required(self) -> list[str]:
        return [
            name
            for name, each in self._signature.parameters.items()
            if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The arguments by name. Positional ones go to the parameters that `given` leaves open."""
        if self._is_plain and not given and not kwargs and len(args) == len(self.parameters):
            return dict(zip(self.parameters, args, strict=True))
        left = [
            each for name, each in self._signature.parameters.items() if name not in given or name in kwargs
        ]
        try:
            bound = self._signature.replace(parameters=left) if given else self._signature
            return {**given, **bound.bind_partial(*args, **kwargs).arguments}
        except TypeError as error:
            raise self._misfit(str(error)) from None

    def _misfit(self, why: str) -> InvalidValue:
        return InvalidValue(
            f"Wrong arguments for {self.name}: {why}. It takes ({', '.join(self.parameters)})."
        )

    def _complete(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if values.keys() == self.parameters.keys():
            return {name: values[name] for name in self.parameters}
        if unknown := values.keys() - self.parameters.keys():
            raise self._misfit(f"it has no {', '.join(sorted(unknown))}")
        bound = inspect.BoundArguments(self._signature, dict(values))
        bound.apply_defaults()
        if missing := [name for name in self.parameters if name not in bound.arguments]:
            raise self._misfit(f"{', '.join(missing)} is missing")
        return bound.arguments

    def record(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """All the arguments, defaults included, as JSON and as they come back from that."""
        return self.record_each(self._complete(values))

    def record_each(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        both = {name: self.parameters[name].record(value) for name, value in values.items()}
        return {name: pair[0] for name, pair in both.items()}, {name: pair[1] for name, pair in both.items()}

    def decode(self, data: Mapping[str, Any], given: Mapping[str, Any] = {}) -> dict[str, Any]:
        """All the arguments: those in JSON, those `given` as they are, and the defaults."""
        known = self.parameters
        decoded = {
            name: known[name].decode(value) if name in known else value for name, value in data.items()
        }
        return self._complete({**decoded, **given})

    def call(self, function: Callable[..., Any], values: dict[str, Any]) -> Any:
        if self._is_plain:
            return function(**values)
        bound = inspect.BoundArguments(self._signature, values)
        return function(*bound.args, **bound.kwargs)
