"""Numbers for each token, kept in arrays and read by users as lists.

A list of Python numbers takes 40 bytes an item, and the garbage collector walks all of it. An
array takes 1 to 8, and is copied, pickled and stored as one block. But no array can pass for a
list everywhere, as in `json.dumps`. So a field holds an array until somebody reads it by its name,
and from then on the list that they got, which they may change. agentsdk's own code uses `held`,
which converts nothing.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, TypeVar

Record = TypeVar("Record", bound=type)


def int_array(values: Sequence[int] = ()) -> "array[int]":
    """A new array of token ids or versions, of 4 bytes each."""
    return _array("i", values)


def mask_array(values: Sequence[int] = ()) -> "array[int]":
    return _array("b", values)


def float_array(values: Sequence[float] = ()) -> "array[float]":
    """Of 8 bytes each, as Python's floats are, so that no value changes."""
    return _array("d", values)


def _array(code: str, values: Sequence[Any]) -> "array[Any]":
    if isinstance(values, array):
        return array(code, values)
    return array(code, struct.pack(f"{len(values)}{code}", *values))  # faster than `array` alone


class _ListField:
    """Takes the place of a dataclass's slot."""

    def __init__(self, slot: Any) -> None:
        self.slot = slot

    def __get__(self, record: object, owner: type | None = None) -> Any:
        if record is None:
            return self
        value = self.slot.__get__(record)
        if isinstance(value, array):
            value = value.tolist()
            self.slot.__set__(record, value)
        return value

    def __set__(self, record: object, value: object) -> None:
        self.slot.__set__(record, value)


def read_as_lists(*names: str) -> Callable[[Record], Record]:
    """Let these fields of a dataclass with slots hold arrays."""

    def decorate(record_class: Record) -> Record:
        for name in names:
            setattr(record_class, name, _ListField(getattr(record_class, name)))
        return record_class

    return decorate


def holding(record_class: type, *names: str) -> tuple[Callable[[object], Any], ...]:
    """For each of these fields of `read_as_lists`, a faster `held` of that field."""
    return tuple(getattr(record_class, name).slot.__get__ for name in names)


def pickled_by_position(record_class: Record) -> Record:
    """Let `pickle` and `copy` keep a dataclass's arrays, and take a third of the time."""
    getters = []
    for own in fields(record_class):
        field = getattr(record_class, own.name)
        getters.append(
            field.slot.__get__ if isinstance(field, _ListField) else attrgetter(own.name)
        )

    def reduce(record: object, protocol: int) -> str | tuple[Any, ...]:
        if type(record) is not record_class:  # a subclass may hold more, or take other arguments
            return object.__reduce_ex__(record, protocol)
        return record_class, tuple([get(record) for get in getters])

    record_class.__reduce_ex__ = reduce  # type: ignore[method-assign,assignment]
    return record_class


def held(record: object, name: str) -> Any:
    """What a field holds. An array stays an array."""
    field = getattr(type(record), name)
    return field.slot.__get__(record) if isinstance(field, _ListField) else getattr(record, name)
