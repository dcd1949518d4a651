"""Reads a flawless reply of `/v1/completions`, as nearly all are, in a tenth of the time.

Most of such a reply is of no use to us: the prompt again, and a label, an offset and a mapping for
each token. Here they never become Python objects. Whatever else a server sends is left to
`vllm_replies.py`, which says what is wrong with it.
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
import orjson

MINUS_INFINITY = -9999
"""What vLLM writes in its place."""
ID_LIMIT = 2**31

_BLOCK_BYTES = 4 * 2048
_ECHO = b'"prompt_token_ids":'


class _Logprobs(msgspec.Struct):
    token_logprobs: list[Annotated[float, msgspec.Meta(gt=MINUS_INFINITY, le=0)]]
    tokens: msgspec.Raw
    content: None = None


class Choice(msgspec.Struct):
    token_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=ID_LIMIT)]]
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length", "abort"]
    index: Literal[0] = 0
    prompt_token_ids: None = None
    routed_experts: str | None = None


class _Reply(msgspec.Struct):
    choices: tuple[Choice]


_DECODER = msgspec.json.Decoder(_Reply)


class _Block(bytes):
    def __hash__(self) -> int:
        """Of a sample, since hashing all bytes takes far longer than comparing them."""
        return hash(self[::29])


def ids_as_json(ids: Sequence[int], before: bytes = b"", after: bytes = b"") -> bytes:
    """A long chat sends the same ids at every turn, so the text of whole blocks is remembered.

    `before` and `after` are joined to it here, which saves a copy.
    """
    data = np.ascontiguousarray(ids, np.int32).view(np.uint8).data
    last = max(len(data) - 1, 0) // _BLOCK_BYTES * _BLOCK_BYTES
    starts = range(0, last, _BLOCK_BYTES)
    blocks = [_block_as_json(_Block(data[start : start + _BLOCK_BYTES])) for start in starts]
    return b"".join([before, b"[", *blocks, _as_json(data[last:])[1:], after])


@functools.lru_cache(maxsize=2048)  # 4 million tokens, in about 45 MB
def _block_as_json(block: _Block) -> bytes:
    return _as_json(block)[1:-1] + b","


def _as_json(data: bytes | memoryview) -> bytes:
    return orjson.dumps(np.frombuffer(data, np.int32), option=orjson.OPT_SERIALIZE_NUMPY)


def usual_choice(body: bytes, prompt_json: bytes | memoryview) -> Choice | None:
    """The one choice, if it has tokens, a valid logprob for each, and this prompt or none."""
    echo = body.find(_ECHO) + len(_ECHO)
    if echo >= len(_ECHO) and body.startswith(prompt_json, echo):
        body = body[:echo] + b"null" + body[echo + len(prompt_json) :]
    try:
        (choice,) = _DECODER.decode(body).choices
    except (ValueError, RecursionError):
        return None
    ids, logprobs = choice.token_ids, choice.logprobs
    labels = b'["token_id:%b"]' % orjson.dumps(ids)[1:-1].replace(b",", b'","token_id:')
    is_whole = ids and len(logprobs.token_logprobs) == len(ids)
    return choice if is_whole and bytes(logprobs.tokens) == labels else None
