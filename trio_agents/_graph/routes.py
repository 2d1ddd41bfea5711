"""Choosing a branch's target by the type of a value."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

import attrs
from typing_extensions import is_typeddict

from trio_agents._convert.annotations import alternatives, fields_of, is_literal, name_of
from trio_agents._graph.node import Node
from trio_agents._values.errors import CompositionError, OutputError


@attrs.frozen(eq=False, repr=False, slots=False)
class Routes:
    _cases: dict[Any, int]
    """A class, a ``TypedDict`` or a one-value ``Literal``, and the index of its target."""

    @classmethod
    def between(cls, source: Node, targets: Sequence[Node]) -> Routes:
        cases: dict[Any, int] = {}
        for index, target in enumerate(targets):
            for case in _cases_of(target.accepts):
                if (other := cases.setdefault(case, index)) != index:
                    what = "any input" if case is object else name_of(case)
                    raise CompositionError(
                        f"branch() has two targets for {what}: "
                        f"{targets[other].label!r} and {target.label!r}. Give each its own "
                        "type, with input= or an annotation."
                    )
        routes = cls(cases)
        if missed := [case for case in _cases_of(source.gives) if not routes._covers(case)]:
            raise CompositionError(
                f"{source.label!r} can give {', '.join(map(name_of, missed))}, for which branch() "
                "has no target. Add one that declares that input."
            )
        return routes

    def choose(self, value: object) -> int:
        """The index of the most specific target that takes ``value``."""
        if (index := self._find(value)) is None:
            raise OutputError(
                f"branch() has no target for {value!r:.80}, a {type(value).__name__}. "
                "Add one that declares that input."
            )
        return index

    def describe(self) -> list[list[str]]:
        """For each target, the types that it takes."""
        targets: dict[int, list[str]] = {}
        for case, index in self._cases.items():
            targets.setdefault(index, []).append(name_of(case))
        return list(targets.values())

    def _find(self, value: object) -> int | None:
        if not (fits := [case for case in self._cases if _fits(value, case, {})]):
            return None
        best = fits[0]
        for case in fits[1:]:
            if _is_plain_class(best) and (not _is_plain_class(case) or issubclass(case, best)):
                best = case
        return self._cases[best]

    def _covers(self, case: Any) -> bool:
        if case is object or case in self._cases:  # an undeclared output is checked as it comes
            return True
        if is_literal(case):
            return self._find(get_args(case)[0]) is not None
        cls: Any = dict if is_typeddict(case) else case
        if any(_is_plain_class(taken) and issubclass(cls, taken) for taken in self._cases):
            return True
        values = [True, False] if cls is bool else list(cls) if issubclass(cls, enum.Enum) else []
        return bool(values) and all(self._find(value) is not None for value in values)


def _cases_of(kind: Any) -> list[Any]:
    cases: list[Any] = []
    for member in alternatives(kind):
        if is_literal(member):
            cases += [Literal[value] for value in get_args(member)]
        else:
            cls = get_origin(member) or member
            cases.append(cls if isinstance(cls, type) and cls is not Any else object)
    return cases


def _is_plain_class(case: Any) -> bool:
    return not is_literal(case) and not is_typeddict(case)


def _fits(value: object, case: Any, seen: dict[tuple[int, Any], bool]) -> bool:
    if is_literal(case):
        return any(type(value) is type(one) and value == one for one in get_args(case))
    if not is_typeddict(case):
        return isinstance(value, case)
    fields = fields_of(case)
    if not isinstance(value, dict) or not value.keys() <= fields.keys():
        return False
    if (id(value), case) not in seen:  # or cases that share a field would be exponential in depth
        seen[id(value), case] = all(
            any(_fits(value[name], member, seen) for member in _cases_of(field.kind))
            if name in value
            else not field.required
            for name, field in fields.items()
        )
    return seen[id(value), case]
