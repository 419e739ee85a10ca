"""Takes a schema's logic apart: a value must satisfy one branch, and a branch is a list of schemas that all hold."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unmask.constraints.schemas.document import TYPES, Document, Schema, listed
from unmask.constraints.schemas.limits import SchemaBudget
from unmask.request import Json

_MAX_COMBINATIONS = 256  # of the choices that apply to one value. The first may have any number of options
_CHOICES = ("anyOf", "oneOf")
_ALL_TYPES = frozenset(TYPES)
_NOTHING: Json = {"enum": []}  # stands for `false`


@dataclass(frozen=True)
class Branch:
    """Of each schema here only its own keywords count: what `$ref` and `allOf` lead to is listed too."""

    parts: Sequence[Json]
    possible: Sequence[Json]  # they may apply or not. They demand nothing, but the properties that they name are known

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def least(self, keyword: str) -> int:
        return max(self.all(keyword), default=0)

    def most(self, keyword: str) -> int | None:
        return min(self.all(keyword), default=None)

    @property
    def types(self) -> frozenset[str]:
        types = _ALL_TYPES
        for names in map(listed, self.all("type")):
            types &= {*names, "integer"} if "number" in names else set(names)
        return types

    @property
    def values(self) -> list[Any] | None:
        """The shortest list that the value must be in."""
        return min([*([value] for value in self.all("const")), *self.all("enum")], key=len, default=None)

    @property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.all("required") for name in names)


class Brancher:
    def __init__(self, document: Document, budget: SchemaBudget) -> None:
        self._document = document
        self._budget = budget
        self.exact = True  # no choice has been passed over

    def branches(self, schemas: Sequence[Schema], possible: Sequence[Schema] = ()) -> list[Branch]:
        found = []
        for parts, passed_over in self._choose(self._reached(schemas), 0, 1):
            conditional = [inner for part in parts for inner in _conditional(part)]
            others = self._reached([*possible, *passed_over, *conditional], everything=True)
            found.append(Branch(parts, others))
        return found

    def _choose(self, parts: list[Json], made: int, combinations: int) -> Iterator[tuple[list[Json], list[Schema]]]:
        """The parts of each branch and the options that it did not take, once the first `made` choices are made."""
        if any(part is _NOTHING for part in parts) or not Branch(parts, ()).types:
            return
        choices = [part[keyword] for part in parts for keyword in _CHOICES if keyword in part]
        if made == len(choices):
            yield parts, []
            return
        options = choices[made]
        if combinations > 1 and combinations * len(options) > _MAX_COMBINATIONS:
            self.exact = False
            yield parts, [option for rest in choices[made:] for option in rest]
            return
        # Options that only add to an object may hold together. Those that are whole objects name their own properties.
        adding = any("properties" in part for part in parts)
        together = [option for option in options if adding or _is_fragment(option)]
        for option in options:
            for chosen, others in self._choose(self._reached([*parts, option]), made + 1, combinations * len(options)):
                yield chosen, [*together, *others]

    def _reached(self, schemas: Iterable[Schema], everything: bool = False) -> list[Json]:
        """The schemas, and those that apply to the same value for certain, or with `everything` perhaps."""
        reached: dict[int, Json] = {}
        pending = list(schemas)[::-1]
        while pending:
            self._budget.check_time()
            schema = pending.pop()
            if schema is False:
                schema = _NOTHING
            if schema is True or id(schema) in reached:
                continue
            reached[id(schema)] = schema
            inner = [self._document.definitions[schema["$ref"]]] if "$ref" in schema else []
            inner += schema.get("allOf", ())
            if everything:
                inner += [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *_conditional(schema)]
            pending += reversed(inner)
        return list(reached.values())


def _conditional(schema: Json) -> list[Schema]:
    return [
        *(schema[key] for key in ("if", "then", "else") if key in schema),
        *schema.get("dependentSchemas", {}).values(),
    ]


def _is_fragment(option: Schema) -> bool:
    return isinstance(option, dict) and "properties" in option and "type" not in option
