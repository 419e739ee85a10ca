"""Checks a finished value with jsonschema, within a time limit and without fetching anything."""

import copy
import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
from jsonschema import Draft202012Validator, ValidationError

from unmask.constraints.schemas import patterns
from unmask.constraints.schemas.document import Document, Schema
from unmask.constraints.schemas.limits import SchemaBudget, SchemaError
from unmask.request import Json

CHECKED_FORMATS = frozenset({*Draft202012Validator.FORMAT_CHECKER.checkers, *patterns.FORMATS})

_Errors = Iterator[ValidationError]


def violation(document: Document, text: str, subject: str) -> str | None:
    """A sentence about `subject` that names the keyword which the JSON in `text` breaks, if it breaks any."""
    names: set[str] = set()
    repeated: set[str] = set()

    def as_object(pairs: list[tuple[str, Any]]) -> Json:
        counts = Counter(name for name, _ in pairs)
        names.update(counts)
        repeated.update(name for name, count in counts.items() if count > 1 and name in document.property_names)
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=as_object)
        error = Checker(document, SchemaBudget()).first_error(value, names)
    except SchemaError as fault:
        return f"{subject} could not be validated: the schema {fault}."
    except RecursionError:
        return f"{subject} could not be validated: it is nested too deeply, or a $ref leads only to itself."
    except (ValueError, OverflowError) as fault:
        return f"{subject} could not be validated: {fault!s:.200}."
    if error:
        keyword = error.validator or "a schema of false"
        return f"{subject} breaks {keyword} at {error.json_path:.200}: {_shortened(error.message)}."
    return f"{subject} gives one of its properties twice: {min(repeated):.100}." if repeated else None


class Checker:
    def __init__(self, document: Document, budget: SchemaBudget) -> None:
        self._document = document
        self._budget = budget
        self._compiled = functools.cache(patterns.compiled)

    def matches(self, pattern: str, text: str) -> bool:
        self._budget.check_time()
        compiled = self._compiled(pattern)
        assert compiled is not None  # or the document would not hold it
        try:
            return compiled.search(text, timeout=self._budget.seconds_left, concurrent=True) is not None
        except TimeoutError:
            raise SchemaError(f"has a pattern that takes too long to match, {pattern:.100}") from None

    def allows_scalar(self, schema: Json, value: Any) -> bool:
        """For a schema without references."""
        return bool(self._validator.evolve(schema=schema).is_valid(value))

    def first_error(self, value: Any, names: set[str]) -> ValidationError | None:
        """`names` are those of all the properties in `value`."""
        definitions = _Definitions(self._without_patterns(names), self._budget)
        schema = {"$ref": "#/$defs/0", "$defs": definitions}
        validator = type(self._validator)(schema, registry=referencing.Registry())
        return next(validator.iter_errors(value), None)

    @functools.cached_property
    def _validator(self) -> Any:
        own: Json = {"pattern": self._pattern, "format": self._format, "multipleOf": _multiple_of}
        keywords = {name: self._timed(check) for name, check in (Draft202012Validator.VALIDATORS | own).items()}
        return jsonschema.validators.extend(Draft202012Validator, keywords)({})

    def _without_patterns(self, names: set[str]) -> dict[str, Schema]:
        """Three of jsonschema's keywords match `patternProperties` with no timeout, so it is given the matches."""
        if not self._document.with_patterns:
            return self._document.definitions
        definitions, holders = copy.deepcopy((self._document.definitions, self._document.with_patterns))
        for holder in holders:
            properties = holder.setdefault("properties", {})
            for pattern, schema in holder.pop("patternProperties").items():
                for name in (name for name in names if self.matches(pattern, name)):
                    properties[name] = {"allOf": [properties[name], schema]} if name in properties else schema
        return definitions

    def _timed(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self._budget.check_time()
            return check(*arguments)

        return timed

    def _pattern(self, _: Any, pattern: str, value: Any, __: Json) -> _Errors:
        if isinstance(value, str) and not self.matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _format(self, _: Any, name: str, value: Any, __: Json) -> _Errors:
        if not isinstance(value, str):
            return
        shaped = name not in patterns.FORMATS or self.matches(patterns.FORMATS[name], value)
        if not shaped or not Draft202012Validator.FORMAT_CHECKER.conforms(value, name):
            yield ValidationError(f"{value!r} is not a valid {name}")


class _Definitions(dict[str, Schema]):
    """References can make work without end, and jsonschema follows some of them outside any keyword."""

    def __init__(self, definitions: dict[str, Schema], budget: SchemaBudget) -> None:
        super().__init__({reference.removeprefix("#/$defs/"): schema for reference, schema in definitions.items()})
        self._budget = budget

    def __getitem__(self, name: str) -> Schema:
        self._budget.check_time()
        return super().__getitem__(name)


def _multiple_of(validator: Any, step: float, value: Any, _: Json) -> _Errors:
    """In decimal, as the numbers were written: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _shortened(message: str) -> str:
    """jsonschema begins with the whole value, and ends with what is wrong."""
    return message if len(message) <= 240 else f"{message[:100]} ... {message[-120:]}"
