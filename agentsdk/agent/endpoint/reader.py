"""Reads only what is new in a request, although its client sends the whole conversation each time.

A request's history is cut into its items without decoding them. Those that an earlier request
began with too, byte for byte, are taken as they were read then. So are the messages that they made.
What is left of the history's cost is copying and comparing, which runs at the speed of memory.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from itertools import chain, compress, count
from typing import Any, Generic, TypeVar

import msgspec

from agentsdk.agent.endpoint.exchange import ApiError, Json, Model, client_messages, read_body
from agentsdk.records import Message

Value = TypeVar("Value")

_CONVERSATIONS = 32  # of one client, that can go on side by side at this low cost
_CHANGED_ITEMS = 4  # clients move marks such as `cache_control` among the last few items
_FIELDS = msgspec.json.Decoder(
    dict[str, list[msgspec.Raw] | dict[str, msgspec.Raw] | str | int | float | bool | None]
)


class Prefixes(Generic[Value]):
    """The latest lists of keys, with a value for each key that depends only on the keys up to it.

    `differ` compares two keys. It is one of `operator`'s, so that no Python code runs for a key.
    """

    def __init__(self, differ: Callable[[Any, Any], bool]) -> None:
        self._differ = differ
        self._lists: list[tuple[Sequence[object], list[Value]]] = []

    def recall(self, keys: Sequence[object]) -> list[Value]:
        """The values of as many of the first keys as are known, in a new list.

        The lists that these keys continue are forgotten, since `keep` puts them in their place.
        """
        known: list[Value] = []
        others = []
        for own, values in self._lists:
            common = self._common(keys, own)
            if common > len(known):
                known = values[:common]
            if len(own) - common > min(_CHANGED_ITEMS, len(own) // 2):
                others.append((own, values))
        self._lists = others
        return known

    def keep(self, keys: Sequence[object], values: list[Value]) -> None:
        self._lists = [*self._lists, (keys[:], values)][-_CONVERSATIONS:]

    def _common(self, first: Sequence[object], second: Sequence[object]) -> int:
        differences = compress(count(), map(self._differ, first, second))
        return next(differences, min(len(first), len(second)))


class Reader:
    """Reads the requests of one client. Nobody may change the items and messages that it gives."""

    def __init__(self) -> None:
        self._items: dict[type, Prefixes[list[Any]]] = {}
        self._messages: Prefixes[list[Message]] = Prefixes(operator.is_not)
        self._systems: dict[str, Message] = {}

    def body(
        self,
        model: type[Model],
        body: bytes,
        key: str,
        expand: Callable[[Any], list[Any]] = lambda item: [item],
        ignored: Collection[str] = (),
    ) -> tuple[Model, list[Any]]:
        """As `read_body`, and the items of its history. The model's `key` may lack earlier ones.

        `expand` gives the items that one stands for.
        """
        prefixes = self._items.setdefault(model, Prefixes(operator.ne))
        try:
            fields = _FIELDS.decode(body)
            sent = fields[key]
            if not isinstance(sent, list):
                raise KeyError(key)
            groups = prefixes.recall(sent)
            shortened = msgspec.json.encode({**fields, key: sent[len(groups) :]})
            request = read_body(model, shortened, ignored)
        except (ValueError, KeyError, RecursionError, ApiError):
            # The history is no list, or there is an error, whose place must be that in the whole.
            sent, groups = [], []
            request = read_body(model, body, ignored)
        groups += map(expand, getattr(request, key))
        if sent:
            prefixes.keep(sent, groups)
        return request, list(chain.from_iterable(groups))

    def messages(
        self,
        items: Sequence[Any],
        param: str,
        separator: str = "",
        as_json: Callable[[Any], Json] = lambda item: item,
    ) -> list[Message]:
        """As `client_messages`, for items that `body` gave.

        A round is a reply with all that follows it up to the next, and can be read on its own.
        Its first item is kept with its messages, and its other items with none.
        """
        rounds = self._messages.recall(items)
        while rounds and not rounds.pop():
            pass  # the last known round may go on, so it is read again
        messages = list(chain.from_iterable(rounds))

        def read_whole(stop: int) -> list[Message]:
            return client_messages([as_json(item) for item in items[:stop]], param, separator)

        for own in _in_rounds([as_json(item) for item in items[len(rounds) :]]):
            try:
                read = client_messages(own, param, separator, start=len(messages))
            except ApiError:  # a late result needs the earlier round that holds its call
                read = read_whole(len(rounds) + len(own))[len(messages) :]
            if not read or (messages and not _begins_a_round(messages[-1], read[0])):
                return read_whole(len(items))  # its roles have other names, such as `gpt`
            messages += read
            rounds += [read] + [[]] * (len(own) - 1)
        self._messages.keep(items, rounds)
        return messages

    def system(self, text: str) -> Message:
        """The same object for the same text, as for every other message that comes again."""
        return self._systems.setdefault(text, {"role": "system", "content": text})


def _in_rounds(items: list[Json]) -> list[list[Json]]:
    rounds: list[list[Json]] = []
    for item in items:
        if rounds and not _begins_a_round(rounds[-1][-1], item):
            rounds[-1].append(item)
        else:
            rounds.append([item])
    return rounds


def _begins_a_round(before: Any, item: Any) -> bool:
    return _is_reply(item) and not _is_reply(before)


def _is_reply(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")
