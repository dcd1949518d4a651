"""Reports the text of a reply while an engine samples it."""

import re
from collections.abc import Callable
from dataclasses import replace

import anyio

from agentsdk.common.log import logger
from agentsdk.errors import EngineError
from agentsdk.policies.generation import Generation, Generator, Request
from agentsdk.policies.template import Template

# Each report reads the whole reply again. So that the cost does not grow with the square of its
# length, a reply is reported once it has grown by this share: after each of its first 1,000 tokens.
_GROWTH = 1 / 1000
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class StreamedReply(Generator):
    """Takes the place of a policy's engine for one reply, which may need several calls.

    `on_text` gets all that is written so far, and says whether the reply is to end there. `first`
    is as in `Vocabulary.decode`.
    """

    def __init__(
        self, engine: Generator, template: Template, first: bool, on_text: Callable[[str], bool]
    ) -> None:
        self._engine = engine
        self._template = template
        self._first = first
        self._on_text = on_text
        self._earlier: list[int] = []
        """The tokens of the calls that were aborted."""
        self._reported = 0

    async def generate(self, request: Request) -> Generation:
        """A call that fails halfway counts as aborted, and so goes on from the same tokens."""
        sampled = Generation([], [], "abort", [])
        call = anyio.CancelScope()

        def on_tokens(piece: Generation) -> None:
            sampled.token_ids.extend(piece.token_ids)
            sampled.logprobs.extend(piece.logprobs)
            sampled.versions.extend(piece.versions)
            if self._report([*self._earlier, *sampled.token_ids], request.sampling.stop):
                call.cancel()

        try:
            with call:
                generation = await self._engine.generate(replace(request, on_tokens=on_tokens))
            if call.cancelled_caught:
                generation = replace(sampled, finish_reason="stop")
        except EngineError as error:
            if not (error.retryable and len(sampled.token_ids)):
                raise
            logger.warning("A streamed reply goes on after a failure of its engine: %s", error)
            generation = sampled
        self._earlier.extend(generation.token_ids)
        return generation

    def _report(self, ids: list[int], stops: tuple[str, ...]) -> bool:
        if len(ids) < self._reported * (1 + _GROWTH):
            return False
        # SentencePiece decodes a run of byte tokens as a whole, so one bad byte spoils them all.
        if _BYTE_TOKEN.fullmatch(self._template.tokenizer.convert_ids_to_tokens(ids[-1]) or ""):
            return False
        self._reported = len(ids)
        text = self._template.decode(ids, first=self._first)
        # An engine may sample past a stop string that it was not sent. Those tokens are cut later.
        return not any(stop in text for stop in stops) and self._on_text(text)
