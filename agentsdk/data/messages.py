"""The one reader of messages from outside: data files, the endpoint's clients and stored runs.

It knows OpenAI's Chat Completions (also with the older `function_call`), OpenAI's Responses items,
Anthropic's blocks and ShareGPT's turns, and gives `Message`s. What it cannot express raises a
ValueError, or an ImageError. It works in three steps:

1. `_read_item` turns each item into one or more messages.
2. `_join_turns` joins the items of one assistant's turn, such as its text and its calls.
3. `_link_results` gives each tool result its call's id and name, and puts them in call order.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

from agentsdk.common.limits import ROW
from agentsdk.content import Content, image_source, is_image_object, is_image_part, join_content
from agentsdk.data.cells import decoded
from agentsdk.images import Image, as_image
from agentsdk.records import Message, MessageCall, message_call

Json = dict[str, Any]
ToImage = Callable[[object], Image]

ROLES = ("system", "user", "assistant", "tool")
MASK_KEYS = (
    *("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
    *("train", "trainable", "training"),
)
_THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALLING_ROLES = ("function_call", "tool_call")  # their text is a call, as JSON
_ROLE_ALIASES = {
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(_CALLING_ROLES, "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
    "human": "user",
    "developer": "system",
}
_OWN_KEYS = ("name", "tool_call_id", "untrained", "provider", "templated")
# Any other key is passed on to the chat template. With such a name, it is more than a note.
_MEANINGFUL_KEY = re.compile(
    "loss|mask|train|weight|reason(?!$)|think|thought|call|audio|image"
    "|^(?:channel|recipient|tools|functions)$"
)
# What the clients of OpenAI and Anthropic write in a call, beside its name and arguments.
_CALL_NOTES = ("id", "type", "index", "cache_control", "caller", "parsed_arguments")
_TAGGED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
# Keys that a message has only between the steps.
_PART_OF_TURN = "agentsdk part of turn"  # it goes on with the assistant's message before it
_ANSWERS = "agentsdk answers"  # the call that a result belongs to


def read_messages(
    items: Iterable[Any],
    *,
    for_training: bool = False,
    separator: str = "",
    start: int = 0,
    to_image: ToImage = as_image,
) -> list[Message]:
    """Our own messages for a chat in any known form. A masked reply gets `weight` 0.

    Args:
        items: The messages, turns or items.
        for_training: Also refuse what matters only to a chat that is learned, such as a weight
            of 0.5.
        separator: What stands between the text parts of one message.
        start: How many messages come before these, for the ids of calls that lack one.
        to_image: Reads what an image part holds.
    """
    read = [
        message
        for item in itertools.chain.from_iterable(map(_without_result_tags, items))
        for message in _read_item(item, for_training, separator, to_image)
    ]
    return cast(list[Message], _link_results(_join_turns(read), start))


def _without_result_tags(item: Any) -> list[Any]:
    """Hermes's ShareGPT turns hold results in the tags that a chat template would add again."""
    is_result = isinstance(item, Mapping) and item.get("from") == "tool"
    if not is_result or not isinstance(item.get("value"), str):
        return [item]
    results = _TAGGED_RESULT.findall(item["value"])
    if not results or _TAGGED_RESULT.sub("", item["value"]).strip():
        return [item]
    return [{**item, "value": result.strip()} for result in results]


def _read_item(item: Any, for_training: bool, separator: str, to_image: ToImage) -> Iterator[Json]:
    if not isinstance(item, Mapping):
        raise ValueError(f"each message needs a role, but one is {item!r:.60}")
    given = _in_openai_form({key: value for key, value in item.items() if value is not None})
    written_role = given.pop("role", None)
    if not isinstance(written_role, str):
        raise ValueError(f"each message needs a role, but one is {item!r:.60}")
    role = written_role.strip().lower()
    if role in _CALLING_ROLES:
        given["tool_calls"] = _calls_in_text(given.pop("content", None), role)
    message: Json = {"role": _ROLE_ALIASES.get(role, role)}

    has_content = "content" in given or "refusal" in given
    if message["role"] == "tool":
        _refuse_list_of_values(given.get("content"))
    parts = _parts(given.pop("content", "")) + _parts(given.pop("refusal", []))
    message["content"] = _content(parts, separator, to_image)
    if message["role"] == "assistant" and not isinstance(message["content"], str):
        raise ValueError("an assistant's message cannot hold an image")
    thoughts = [_text(given.pop(key), key) for key in _THINKING_KEYS if key in given]
    thoughts.append("\n\n".join(part["thinking"] for part in parts if part.get("thinking")))
    calls = [part["call"] for part in parts if "call" in part] + _pop_calls(given)
    results = [_result(part["result"], to_image) for part in parts if "result" in part]
    if not (has_content or calls or any(thoughts)):
        raise ValueError(f"each message needs text as content: {item!r:.60}")
    if message["role"] != "assistant" and (calls or any(thoughts)):
        raise ValueError(f"only an assistant's message can think or call tools: {item!r:.60}")
    if any(thoughts):
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, thoughts)))
    if calls:
        message["tool_calls"] = calls
    if _pop_mask(given, message["role"], for_training):
        message["weight"] = 0
    if for_training:
        _refuse_unknown(given, calls)

    yield from results  # in Anthropic's form, they are blocks of a user's message
    if message["content"] or not results:
        yield message | {key: value for key, value in given.items() if value != ""}


def _in_openai_form(item: Json) -> Json:
    """A ShareGPT turn or a Responses item, with the keys of a Chat Completions message."""
    if "from" in item and "role" not in item:
        item["role"] = item.pop("from")
        if "value" in item:
            item["content"] = item.pop("value")
        return item
    kind = item.get("type")
    if kind == "function_call_output":
        call_id = item.get("call_id", "")
        return {"role": "tool", "content": item.get("output", ""), "tool_call_id": call_id}
    if kind not in ("message", "reasoning", "function_call"):
        return item
    for key in ("type", "id", "status", "encrypted_content"):
        item.pop(key, None)
    if kind == "reasoning":
        content, summary = item.pop("content", ""), item.pop("summary", "")
        item |= {"content": "", "reasoning_content": content or summary}
    elif kind == "function_call":
        function = {key: item.pop(key) for key in ("name", "arguments") if key in item}
        item["tool_calls"] = [{"id": item.pop("call_id", ""), "function": function}]
    item.setdefault("role", "assistant")
    return item | {_PART_OF_TURN: True}


def _parts(content: Any) -> list[Json]:
    """Content as parts, each with one key: `text`, `image`, `thinking`, `call` or `result`."""
    if not isinstance(content, str | list):
        raise ValueError(f"each message needs text as content, not {content!r:.60}")
    return [_part(part) for part in ([content] if isinstance(content, str) else content)]


def _part(part: Any) -> Json:
    if isinstance(part, str):
        return {"text": part}
    if is_image_part(part) or is_image_object(part):
        return {"image": image_source(part)}
    if not isinstance(part, Mapping):
        raise ValueError(f"a part of a message must be text or an object, not {part!r:.60}")
    if any(part.get(key) not in (None, 1) for key in MASK_KEYS):
        raise ValueError(f"only a whole reply can be masked, not a part of one: {part!r:.60}")
    keys = ("text", "refusal", *_THINKING_KEYS, "value", "content")
    words = next((part[key] for key in keys if part.get(key) is not None), "")
    match part.get("type") or _kind_of_untyped(part):
        case "text" | "input_text" | "output_text" | "refusal":
            return {"text": _text(words, "a text part")}
        case "thinking" | "reasoning" | "reasoning_text" | "summary_text" | "redacted_thinking":
            return {"thinking": _text(words, "a thinking part")}
        case "tool_use":
            return {"call": _call(part)}
        case "tool_result":
            return {"result": part}
    raise ValueError(f"only text and images are supported, and not audio or files: {part!r:.60}")


def _kind_of_untyped(part: Mapping[str, Any]) -> str | None:
    """Gemini's and Bedrock's parts have no type. Nor has a tool's result that is a list of hits."""
    if "text" not in part:
        return None
    others = {key for key, value in part.items() if value is not None} - {"text", *MASK_KEYS}
    if unknown := others - {"thought", "thought_signature", "thoughtSignature", "cache_control"}:
        raise ValueError(
            f"a part of a message has no type, and its {min(unknown)!r} would be lost. Write data "
            "as one text, such as JSON"
        )
    return "thinking" if part.get("thought") else "text"


def _content(parts: list[Json], separator: str, to_image: ToImage) -> Content:
    shown = (part for part in parts if "text" in part or "image" in part)
    pieces = (part["text"] if "text" in part else to_image(part["image"]) for part in shown)
    return join_content(pieces, separator)


def _result(block: Mapping[str, Any], to_image: ToImage) -> Json:
    """The message for Anthropic's `tool_result` block."""
    _refuse_list_of_values(block.get("content"))
    parts = _parts(block.get("content") or "")
    if not all("text" in part or "image" in part for part in parts):
        raise ValueError(f"a tool's result must be text or images, not {block['content']!r:.60}")
    text = "".join(part.get("text", "") for part in parts)
    if block.get("is_error") and "error" not in text.lower():
        parts.insert(0, {"text": "Error: "})
    content = _content(parts, "", to_image)
    return {"role": "tool", "content": content, "tool_call_id": block.get("tool_use_id", "")}


def _refuse_list_of_values(result: object) -> None:
    """As the parts of one text, 12 and 7 would become 127."""
    if isinstance(result, list) and len(result) > 1 and all(isinstance(x, str) for x in result):
        raise ValueError(
            f"a tool's result is the list {result!r:.60}. Write it as one text, such as JSON"
        )


def _text(content: Any, what: str) -> str:
    """Text, or a list of parts that hold only text."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        parts = [_part(part) for part in content]
        if all("text" in part or "thinking" in part for part in parts):
            return "".join(part.get("text") or part.get("thinking", "") for part in parts)
    raise ValueError(f"{what} must be text, not {content!r:.60}")


def _calls_in_text(text: Any, role: str) -> list[Any]:
    calls = decoded(text, f"a {role}")
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise ValueError(f"a {role} must be JSON with a name, not {text!r:.60}")
    return calls


def _pop_calls(given: Json) -> list[MessageCall]:
    calls = decoded(given.pop("tool_calls", []), "tool_calls") or []
    if not isinstance(calls, list):
        raise ValueError(f"tool_calls must be a list, not {calls!r:.60}")
    if older := given.pop("function_call", None):
        calls = [*calls, decoded(older, "function_call")]
    return [_call(call) for call in calls]


def _call(call: Any) -> MessageCall:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a name, but one is {call!r:.60}")
    keys = ("arguments", "input", "parameters", "args")
    arguments: Any = next((function[key] for key in keys if function.get(key)), {})
    if isinstance(arguments, str):
        arguments = decoded(arguments, "a tool call's arguments")
    if not isinstance(arguments, dict):
        raise ValueError(f"a tool call's arguments must be an object, not {arguments!r:.60}")
    written = {key for key, value in function.items() if value is not None}
    if unknown := written - {*keys, "name", *_CALL_NOTES}:
        raise ValueError(f"a tool call has {min(unknown)!r} outside its arguments")
    ROW.check(arguments)
    read = message_call(str(call.get("id") or ""), function["name"], arguments)
    if call.get("error"):  # as a run stores a call that could not be read
        read["error"], read["raw"] = call["error"], call.get("raw", "")
    return read


def _pop_mask(given: Json, role: str, for_training: bool) -> bool:
    """Whether this is a reply that is not to be learned."""
    masks = {key: given.pop(key) for key in MASK_KEYS if key in given}
    if isinstance(given.get("masked"), bool):
        masks["masked"] = not given.pop("masked")
    for key, value in masks.items() if for_training else ():
        if value not in (0, 1):
            raise ValueError(f"a reply is learned in full or not at all, so {key} must be 0 or 1")
        if value and role != "assistant":
            raise ValueError(f"only replies are learned, but {key} asks for a message of {role!r}")
    return role == "assistant" and 0 in masks.values()


def _refuse_unknown(others: Json, calls: list[MessageCall]) -> None:
    for key, value in others.items():
        if key not in _OWN_KEYS and _MEANINGFUL_KEY.search(key.lower()) and value not in ("", []):
            raise ValueError(f"a message has the key {key!r}, which would be ignored. Remove it")
    for call in calls:
        if "error" in call:
            raise ValueError(f"a tool call cannot be read: {call['error']}")


def _join_turns(messages: list[Json]) -> list[Json]:
    """Several forms store one turn's thinking, text and calls as items of their own."""
    joined: list[Json] = []
    for message in messages:
        is_part = message.pop(_PART_OF_TURN, False)
        turn = joined[-1] if joined else {}
        if turn.get("role") != "assistant" or message["role"] != "assistant":
            joined.append(message)
        elif is_part or "tool_calls" in turn or "tool_calls" in message:
            _add_to_turn(turn, message, separator="" if is_part else "\n\n")
        else:
            joined.append(message)
    return joined


def _add_to_turn(turn: Json, message: Json, separator: str) -> None:
    if turn.get("weight") != message.get("weight") or "untrained" in message:
        raise ValueError("two assistant's messages make one turn, but only one of them is masked")
    for key in ("content", "reasoning_content"):
        if message.get(key):
            turn[key] = separator.join(filter(None, [turn.get(key), message[key]]))
    if "tool_calls" in message:
        turn["tool_calls"] = turn.get("tool_calls", []) + message["tool_calls"]


def _link_results(messages: list[Json], start: int) -> list[Json]:
    """Most templates show no ids, so a result's place alone says which call it answers."""
    linked: list[Json] = []
    earlier_ids: set[str] = set()
    for are_results, group in itertools.groupby(messages, lambda m: m["role"] == "tool"):
        run = list(group)
        calls = linked[-1].get("tool_calls", []) if linked else []
        if are_results and calls:
            run = _in_call_order(run, calls, earlier_ids)
        linked += run
        earlier_ids.update(call["id"] for message in run for call in message.get("tool_calls", ()))
    for number, message in enumerate(linked, start):
        for index, call in enumerate(message.get("tool_calls", ())):
            # Mistral's template takes only ids of nine letters and digits.
            call["id"] = call["id"] or f"c{number:05}{index:03}"
        if call := message.pop(_ANSWERS, None):
            message.setdefault("name", call["function"]["name"])
            message["tool_call_id"] = call["id"]
    return linked


def _in_call_order(results: list[Json], calls: list[Json], earlier_ids: set[str]) -> list[Json]:
    answers: dict[int, Json] = {}  # by the index of the call
    late = []  # results for calls of an earlier turn, or further ones for the same call
    for result in results:
        waiting = [index for index in range(len(calls)) if index not in answers]
        call_id = result.get("tool_call_id")
        if call_id and any(call["id"] for call in calls):
            if call_id not in earlier_ids:
                raise ValueError(f"a tool's result has the id {call_id!r:.40}, which no call has")
            fitting = [index for index in waiting if calls[index]["id"] == call_id]
        else:
            named = [i for i in waiting if calls[i]["function"]["name"] == result.get("name")]
            fitting = named or waiting
        if fitting:
            answers[fitting[0]] = result | {_ANSWERS: calls[fitting[0]]}
        else:
            late.append(result)
    for index in range(len(answers)):
        if index not in answers:
            name = calls[index]["function"]["name"]
            raise ValueError(f"the call of {name!r} has no result, but a later call has one")
    return [answers[index] for index in range(len(answers))] + late
