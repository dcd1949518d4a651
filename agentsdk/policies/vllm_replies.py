"""Reads vLLM's sampling replies, and checks every field that it uses. No I/O."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from tokenize import TokenError
from typing import Any

import numpy as np
import orjson
from numpy.lib import format as npy

from agentsdk.common.limits import SERVER_REPLY, LimitError
from agentsdk.errors import EngineError
from agentsdk.policies.generation import Ending, Generation
from agentsdk.policies.routing import UNKNOWN, RouterSizes
from agentsdk.policies.usual_reply import ID_LIMIT, MINUS_INFINITY, usual_choice
from agentsdk.records import Routing

_INT8_EXPERTS = 128
_FINISH_REASONS: dict[str, Ending] = {
    "stop": "stop",
    "tool_calls": "stop",
    "length": "length",
    "abort": "abort",
}


def parse_generation(
    body: object, *, index: int = 0, version: int = 0, prompt: list[int] | None = None
) -> Generation:
    """Read the ids and logprobs in a reply of a vLLM server.

    A logprob that cannot be trusted is NaN. Any other fault raises `EngineError`.

    Args:
        body: A reply from `/v1/completions`, `/v1/chat/completions` or `/inference/v1/generate`,
            as bytes, text, a whole event stream or decoded JSON.
        index: The choice to read.
        version: The weight version to record for its tokens.
        prompt: The ids that were sent. A reply that echoes another prompt is an error.

    Example:
        generation = parse_generation(response.content, prompt=ids)
    """
    return _generation(_choice_parts(body, index), version, prompt)


def parse_completion(
    body: bytes,
    version: int,
    prompt: Sequence[int],
    routing: tuple[RouterSizes, int] | None,
    prompt_json: bytes | memoryview | None = None,
) -> Generation:
    """With `routing`, also read the experts of a model of those sizes, from that token on.

    With the prompt as it was sent, a usual reply is read quickly.
    """
    choice = usual_choice(body, prompt_json) if prompt_json else None
    if choice is None:
        parts = _choice_parts(body, 0)
        generation = _generation(parts, version, prompt)
        routed_experts = parts[-1].get("routed_experts")
    else:
        ids, logprobs = choice.token_ids, choice.logprobs.token_logprobs
        generation = Generation(ids, logprobs, choice.finish_reason, [version] * len(ids))
        routed_experts = choice.routed_experts
    if routing is None or not generation.token_ids:
        return generation
    sizes, start = routing
    stop = len(prompt) + len(generation.token_ids) - 1  # the last sampled token was not run
    experts = parse_routing(routed_experts, sizes, start, stop)
    return replace(generation, routing=experts)


def parse_piece(event: bytes, version: int, prompt: Sequence[int]) -> Generation | None:
    """The tokens in one line of a stream. None if it has none, or if it ends the reply."""
    data = event.removeprefix(b"data:").strip()
    if not event.startswith(b"data:") or data == b"[DONE]":
        return None
    (part,) = _choice_parts(data, 0)
    if part.get("finish_reason") is not None:
        return None
    piece = _generation([part | {"finish_reason": "abort"}], version, prompt)
    return piece if len(piece.token_ids) else None


def _generation(
    parts: list[dict[str, Any]], version: int, prompt: Sequence[int] | None
) -> Generation:
    token_ids: list[int] = []
    logprobs: list[float] = []
    for part in parts:
        ids = _token_ids(part)
        token_ids += ids
        logprobs += _logprobs(part.get("logprobs"), ids)
    echo = parts[0].get("prompt_token_ids")
    if prompt is not None and echo is not None and echo != list(prompt):
        raise EngineError("The reply is to another prompt. Check any proxy in front of the server.")
    return Generation(
        token_ids, logprobs, _finish_reason(parts[-1], token_ids), [version] * len(token_ids)
    )


def parse_prompt_logprobs(body: bytes, prompt: list[int]) -> list[float]:
    """One value for each token of the prompt. Nothing predicts the first, so that one is NaN."""
    entries = _choice_parts(body, 0)[0].get("prompt_logprobs")
    try:
        pairs = zip(entries[1:], prompt[1:], strict=True)  # type: ignore[index]
        values = [None, *(entry[str(token)]["logprob"] for entry, token in pairs)]
    except (TypeError, KeyError, ValueError):
        raise EngineError(
            f"The reply's `prompt_logprobs` are not those of the prompt: {excerpt(entries)}. "
            "Check the server's version, and any proxy in front of it."
        ) from None
    return _logprobs({"token_logprobs": values}, prompt)


def parse_json(body: bytes) -> Any:
    """The value, if it is JSON within the limits on a server's reply."""
    try:
        SERVER_REPLY.check_size(len(body))
        try:
            value = orjson.loads(body)
        except orjson.JSONDecodeError:
            return SERVER_REPLY.parse_json(body)  # slower, but reads the NaN that Python writes
        if _may_be_deep(body):
            SERVER_REPLY.check(value)
    except LimitError as error:
        raise EngineError(f"Refused: {error}.", retryable=False) from error
    except ValueError as error:
        raise EngineError(
            f"The reply is not JSON, or was cut off: {excerpt(body)}. "
            "Check the URL, and any proxy in front of the server."
        ) from error
    return value


def excerpt(value: object) -> str:
    """The start of a value, for a message."""
    if isinstance(value, bytes):
        value = value[:600].decode(errors="replace")
    try:
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        return f"a {type(value).__name__}"
    return repr(text[:500]) + ("…" if len(text) > 500 else "")


def _may_be_deep(body: bytes) -> bool:
    """A cheap upper bound on the nesting: count the brackets, but not those of siblings."""
    return body.count(b"[") + body.count(b"{") - body.count(b"},{") > SERVER_REPLY.depth


def _choice_parts(body: object, index: int) -> list[dict[str, Any]]:
    """The choice itself, or its pieces in a stream."""
    events = _events(body) if isinstance(body, bytes | str) else [body]
    parts = [
        choice
        for event in events
        if isinstance(event, dict) and isinstance(event.get("choices"), list)
        for place, choice in enumerate(event["choices"])
        if isinstance(choice, dict) and choice.get("index", place) == index
    ]
    if not parts or len(parts) > len(events):
        raise EngineError(
            f"The reply has no single entry {index} in `choices`: {excerpt(body)}. "
            "Check that the URL is a vLLM server's, and read its log."
        )
    return parts


def _events(body: bytes | str) -> list[Any]:
    raw = body.encode(errors="replace") if isinstance(body, str) else body
    if not raw.startswith(b"data:") or len(raw) > SERVER_REPLY.size:
        return [parse_json(raw)]
    lines = (line[5:].strip() for line in raw.splitlines() if line.startswith(b"data:"))
    return [parse_json(line) for line in lines if line != b"[DONE]"]


def _token_ids(choice: dict[str, Any]) -> list[int]:
    ids = choice.get("token_ids")
    if ids is None:
        raise EngineError(
            f"The reply has no `token_ids`: {excerpt(choice)}. The request needs "
            "`return_token_ids`. Check that the server is vLLM, and that no proxy removes fields."
        )
    if not isinstance(ids, list) or (
        ids and (set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= ID_LIMIT)
    ):
        raise EngineError(
            f"The reply's `token_ids` are not a list of ids: {excerpt(ids)}. "
            "Check the server's version, and any proxy in front of it."
        )
    return ids


def _finish_reason(choice: dict[str, Any], ids: list[int]) -> Ending:
    stated = choice.get("finish_reason")
    reason = _FINISH_REASONS.get(stated) if isinstance(stated, str) else None
    if reason is None or not (ids or reason == "abort"):
        raise EngineError(
            f"The reply has {len(ids)} tokens and the `finish_reason` {excerpt(stated)}, so it is "
            "not a finished generation. Read the server's log."
        )
    return reason


def _logprobs(field: object, ids: list[int]) -> list[float]:
    """A wrong count or label means that no value is known to be in its place."""
    values, labels = _values_and_labels(field)
    if not isinstance(values, list) or len(values) != len(ids) or not _labels_fit(labels, ids):
        return [math.nan] * len(ids)
    return [
        float(value) if type(value) in (float, int) and MINUS_INFINITY < value <= 0 else math.nan
        for value in values
    ]


def _values_and_labels(field: object) -> tuple[object, object]:
    if not isinstance(field, dict):
        return None, None
    if not isinstance(field.get("content"), list):
        return field.get("token_logprobs"), field.get("tokens")
    entries = [entry if isinstance(entry, dict) else {} for entry in field["content"]]
    labels = [entry.get("token_id", entry.get("token")) for entry in entries]
    return [entry.get("logprob") for entry in entries], labels


def _labels_fit(labels: object, ids: list[int]) -> bool:
    """A label is an id, `token_id:N`, or text, which cannot be checked without a tokenizer."""
    if not isinstance(labels, list):
        return True
    expected = [f"token_id:{token}" for token in ids]
    return labels == expected or (len(labels) == len(ids) and all(map(_label_fits, labels, ids)))


def _label_fits(label: object, token: int) -> bool:
    if isinstance(label, str):
        return not label.startswith("token_id:") or label == f"token_id:{token}"
    return label is None or (type(label) is int and label == token)


def parse_routing(field: object, sizes: RouterSizes, start: int, stop: int) -> Routing | None:
    """The tokens from `start` to `stop`, from a choice's `routed_experts`: a base64 `.npy` file.

    With a wrong count no row is known to be in its place, so all are unknown. The bytes are kept as
    they came where that is possible. The trainer's ranks sort them, and skip repeated experts.
    """
    experts = _decode_npy(field)
    # A server that does not know `routed_experts_prompt_start` gives the whole prompt's.
    shapes = {(rows, sizes.layers, sizes.chosen) for rows in (stop - start, stop)}
    if experts is None or experts.shape not in shapes or experts.dtype.kind not in "iu":
        return None
    experts = experts[len(experts) - (stop - start) :]
    if experts.size and not 0 <= experts.min() <= experts.max() < sizes.experts:
        exist = ((experts >= 0) & (experts < sizes.experts)).all(axis=-1, keepdims=True)
        experts = np.where(exist, experts.astype(np.int16), np.int16(UNKNOWN))
    routing: Routing = experts.astype(np.int8 if sizes.experts <= _INT8_EXPERTS else np.int16)
    if sizes.chosen > 1:
        # vLLM leaves zeros where it has recorded nothing, as in layers without experts.
        routing[routing[..., 0] == routing[..., 1]] = UNKNOWN
    return routing


def _decode_npy(field: object) -> np.ndarray | None:
    """Not `np.load`, which first allocates whatever size the header claims."""
    if not isinstance(field, str):
        return None
    try:
        file = io.BytesIO(base64.b64decode(field, validate=True))
        npy.read_magic(file)
        shape, fortran, dtype = npy.read_array_header_1_0(file)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")
    except (ValueError, TypeError, SyntaxError, TokenError):
        return None
