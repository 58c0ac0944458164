"""The outside of a task or tool as JSON: enough to call it without having its code or its classes."""

from __future__ import annotations

import ast
import inspect
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Struct

from shepherd.errors import InvalidValue
from shepherd.runtime.values import Signature, Type, object_schema
from shepherd.trace import codec

Schema = dict[str, Any]
OWN_DEFAULT = {"$default": True}
"""Stands for a default that only the code itself can work out."""

_P = inspect.Parameter
_KINDS = (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD, _P.VAR_POSITIONAL, _P.KEYWORD_ONLY, _P.VAR_KEYWORD)
_JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "None": "null",
    "list": "array",
    "dict": "object",
}


class Parameter(Struct):
    name: str
    kind: int
    default: list[Any]
    """One item, or none if the parameter is required."""
    schema: Schema


class Shape(Struct):
    name: str
    doc: str | None
    parameters: list[Parameter]
    result: Schema
    definitions: Schema = {}
    """What the parameters' schemas refer to. The result's has its own, under `$defs`."""

    def function(self) -> Any:
        """A stand-in with this name, docstring and parameter list."""

        async def function() -> None:
            raise NotImplementedError

        function.__name__ = function.__qualname__ = self.name
        function.__doc__, function.__annotations__ = self.doc, {}
        vars(function)["__signature__"] = inspect.Signature(
            [
                _P(p.name, _KINDS[p.kind], default=p.default[0] if p.default else _P.empty)
                for p in self.parameters
            ]
        )
        return function

    def signature(self) -> Signature:
        signature = Signature(self.function(), {})
        for each in self.parameters:
            signature.parameters[each.name].schema = each.schema, self.definitions
        signature.result = SchemaType(self.result, signature.result.what)
        return signature


class SchemaType(Type):
    """A type that is known by its schema. Its values are plain JSON."""

    def __init__(self, schema: Schema, what: str) -> None:
        plain = {"{}": Any, '{"type":"string"}': str, '{"type":"null"}': None}
        super().__init__(plain.get(codec.encode(schema).decode(), Annotated[Any, "described"]), what)
        self._whole = schema
        self.schema = {k: v for k, v in schema.items() if k != "$defs"}, schema.get("$defs", {})

    def record(self, value: object) -> tuple[Any, Any]:
        self._validate(value)
        return super().record(value)

    def decode(self, data: Any) -> Any:
        self._validate(data)
        return super().decode(data)

    def _validate(self, data: Any) -> None:
        if not self._whole:
            return
        from jsonschema import Draft202012Validator, validators
        from referencing import Registry

        # The schema is untrusted: its regular expressions do not run here, and its references fetch nothing.
        ignored = dict.fromkeys(("pattern", "patternProperties", "additionalProperties"), lambda *_: ())
        checker: Any = validators.extend(Draft202012Validator, ignored)  # type: ignore[no-untyped-call]
        try:
            error = next(checker(self._whole, registry=Registry()).iter_errors(data), None)
        except Exception as problem:
            raise InvalidValue(f"{self.what} has a schema that cannot be used: {problem!r:.200}.") from None
        if error is not None:
            raise InvalidValue(
                f"{self.what} is not valid at {error.json_path}: {error.message:.300}.",
                hint="Give a valid one.",
            )


def schema_of(kind: Type) -> Schema:
    """Empty where the type holds tasks or scopes, which have no JSON form."""
    if "shepherd." not in repr(kind.annotation):
        with suppress(InvalidValue):
            whole = object_schema({"result": kind}, [])
            return {
                **whole["properties"]["result"],
                **({"$defs": whole["$defs"]} if "$defs" in whole else {}),
            }
    return {}


def _default(value: object) -> list[Any]:
    if value is _P.empty:
        return []
    with suppress(TypeError, ValueError):
        if (data := codec.decode(codec.encode(value))) == value:
            return [data]
    return [OWN_DEFAULT]


def shape_of(function: Any, signature: Signature) -> Shape:
    whole: Schema = {"properties": {}}
    with suppress(InvalidValue):
        whole = object_schema(signature.parameters, [])
    parameters = [
        Parameter(name, _KINDS.index(each.kind), _default(each.default), whole["properties"].get(name, {}))
        for name, each in inspect.signature(function).parameters.items()
    ]
    return Shape(
        function.__name__, function.__doc__, parameters, schema_of(signature.result), whole.get("$defs", {})
    )


def shape_in(source: str, name: str) -> Shape:
    """Read off the source, which is parsed and never run. Only the outermost built-in type is understood."""
    try:
        module = ast.parse(source, "<source>")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InvalidValue(
            f"The source of {name} is not valid Python: {error}.", hint="Correct it."
        ) from None
    found = {node.name: node for node in module.body if isinstance(node, ast.AsyncFunctionDef)}
    if name not in found:
        raise InvalidValue(
            f"The source has no `async def {name}` at its top level. It has: {', '.join(found) or 'none'}."
        )
    node, args = found[name], found[name].args
    positional = [(arg, 0) for arg in args.posonlyargs] + [(arg, 1) for arg in args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + list(args.defaults)
    listed = [(arg, kind, default) for (arg, kind), default in zip(positional, defaults, strict=True)]
    listed += [(args.vararg, 2, None)] if args.vararg else []
    listed += [(arg, 3, default) for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True)]
    listed += [(args.kwarg, 4, None)] if args.kwarg else []
    if len({arg.arg for arg, _, _ in listed}) < len(listed):
        raise InvalidValue(f"Two parameters of {name} have the same name.", hint="Rename one.")
    parameters = [
        Parameter(arg.arg, kind, _literal(default), _schema(arg.annotation)) for arg, kind, default in listed
    ]
    return Shape(name, ast.get_docstring(node, clean=False), parameters, _schema(node.returns))


def _literal(node: ast.expr | None) -> list[Any]:
    try:
        return _default(ast.literal_eval(node) if node else _P.empty)
    except (ValueError, TypeError, RecursionError):
        return [OWN_DEFAULT]


def _schema(annotation: ast.expr | None) -> Schema:
    outer = annotation.value if isinstance(annotation, ast.Subscript) else annotation
    name = (
        outer.id
        if isinstance(outer, ast.Name)
        else str(outer.value)
        if isinstance(outer, ast.Constant)
        else ""
    )
    return {"type": _JSON_TYPES[name]} if name in _JSON_TYPES else {}
