"""`agentsdk serve` streams the marked reply, and the stream has the text of the whole answer."""

import asyncio
import json
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from aiohttp import web
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from agentsdk import Agent, evaluate, open_team, read_rollouts
from agentsdk.common.threads import in_thread
from agentsdk.errors import EngineError
from agentsdk.testing import run_agent
from tests.sdk.commands.serving import (
    Bytes,
    Typist,
    ask,
    chat_pieces,
    message_pieces,
    response_pieces,
    scripted_team,
    served,
)

pytestmark = pytest.mark.anyio
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr("agentsdk.common.retries.FIRST_BACKOFF_SECONDS", 0.001)


@asynccontextmanager
async def serving_script(script, agent="single_turn_agent", **keys):
    engine = script if isinstance(script, Typist) else Typist(script)
    async with scripted_team(engine, agent, **keys) as team, served(team) as client:
        yield client


async def both_ways(client, **options):
    """The pieces and the ending of a stream, once the whole answer has proved to be the same."""
    pieces, reason = await chat_pieces(client, **options)
    whole = (await ask(client, "Hi", **options)).choices[0]
    assert ("".join(pieces), reason) == (whole.message.content, whole.finish_reason)
    return pieces, reason


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Calculates(Agent):
    async def run(self, params, *, raw_prompt):
        await self.chat("assistant", raw_prompt, tools=[add]).reply_with_tools(params, output=True)


@pytest.mark.parametrize(
    ("script", "stop", "pieces"),
    [
        ("ab c\n", None, ["a", "b", " c"]),
        ("é😀", None, ["é", "😀"]),
        ("<think>Hm.</think>\n\na<b", None, ["a", "<b"]),
        ("aENbEND c", "END", ["a", "ENb"]),
        ("abEN", "END", ["a", "b", "EN"]),
        ("xabc", ["b", "abc"], ["x"]),
        ("a b", " b", ["a"]),
    ],
)
async def test_each_piece_is_sent_as_soon_as_it_is_sure(script, stop, pieces):
    async with serving_script(script) as client:
        assert await both_ways(client, stop=stop) == (pieces, "stop")


async def test_a_clients_stop_string_ends_the_sampling_but_not_inside_thinking():
    engine, counts = Typist("<think>a,b</think>cd,ef" + "g" * 100), []

    async def note(count):
        counts.append(count)

    async with serving_script(engine) as client:
        await ask(client, "Hi")  # shows that the policy opens its thinking
        engine.before_token = note
        assert await both_ways(client, stop=",") == (["c", "d"], "stop")
        usage = (await ask(client, "Hi", stop=",")).usage
    assert max(counts) + 1 == usage.completion_tokens == len("<think>a,b</think>cd,")


async def test_the_teams_own_stop_string_and_a_prefill():
    class Prefills(Agent):
        async def run(self, params, *, raw_prompt):
            chat = self.chat("assistant", raw_prompt)
            await chat.reply(params, prefill="<think>So", stop="END", output=True)

    async with serving_script(", hm.</think>ab END c", Prefills) as client:
        assert await both_ways(client) == (["a", "b"], "stop")


@pytest.mark.parametrize(
    ("read", "endings"),
    [
        (lambda client, limit: chat_pieces(client, max_tokens=limit), ("stop", "length")),
        (response_pieces, ("completed", "incomplete")),
        (message_pieces, ("end_turn", "max_tokens")),
    ],
)
async def test_every_protocol_streams_and_cuts_at_the_clients_limit(read, endings):
    async with serving_script("abcdefgh") as client:
        assert await read(client, 100) == (list("abcdefgh"), endings[0])
        assert await read(client, 5) == (list("abcde"), endings[1])


async def test_the_first_token_arrives_before_the_second_is_sampled_and_hanging_up_cancels():
    engine, cancelled = Typist("abcdefgh"), asyncio.Event()

    async def wait_for_ever(count):
        try:
            if count == 1:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.set()
            raise

    engine.before_token = wait_for_ever
    async with serving_script(engine) as client:
        async with await ask(client, "Hi", stream=True) as stream:
            deltas = [(await anext(stream)).choices[0].delta for _ in range(2)]
            assert [(d.role, d.content) for d in deltas] == [("assistant", ""), (None, "a")]
        await cancelled.wait()


async def test_a_tool_loop_streams_what_is_said_but_no_call():
    engine = Typist([f"Oh.\n{CALL}", CALL, "<think>So.</think>3!"])
    async with scripted_team(engine, Calculates) as team, served(team) as client:
        assert await both_ways(client) == (["O", "h", ".", "\n\n3", "!"], "stop")
        assert (await team.run(question="Hi")).output == "3!"
        asked = len(engine.requests)
        assert await both_ways(client, max_tokens=20) == (["O", "h", "."], "length")
        assert len(engine.requests) == asked + 2  # no turn follows the limit


@pytest.mark.parametrize(
    ("agent", "marked"),
    [("tool_agent", "assistant"), ("planner", "planner"), ("debate", "debater")],
)
async def test_built_in_agents_stream_their_last_reply_alone(agent, marked):
    engine = Typist("- abc")
    async with serving_script(engine, agent) as client:
        assert await chat_pieces(client, max_tokens=3) == (["-", " a"], "length")
    streamed = [request for request in engine.requests if request.on_tokens]
    assert [(request.role, request.sampling.max_tokens) for request in streamed] == [(marked, 3)]
    assert all(r.sampling.max_tokens > 3 for r in engine.requests if not r.on_tokens)


async def test_only_a_streamed_request_makes_the_engine_stream():
    engine = Typist("abc")
    async with scripted_team(engine) as team, served(team) as client:
        await ask(client, "Hi")
        await team.run(question="Hi")
    assert [request.on_tokens for request in engine.requests] == [None, None]


async def test_an_output_that_is_named_afterwards_comes_whole_and_is_cut():
    class Picks(Agent):
        async def run(self, params, *, raw_prompt):
            self.set_output((await self.call("single_turn_agent")).reply.text.upper())

    async with serving_script("abé d", Picks) as client:
        assert await both_ways(client) == (["ABÉ D"], "stop")
        assert await both_ways(client, max_completion_tokens=3) == (["AB"], "length")


async def test_a_reply_goes_on_from_its_streamed_tokens_after_the_engine_fails():
    # Asked again from the start, this model would say something else.
    engine = Typist(lambda prompt, _: "de" if prompt.endswith("abc") else script.pop(0))
    script = ["abcXX", "other"]

    async def fail(count):
        if count == 3:
            raise EngineError("It died.")

    engine.before_token = fail
    async with serving_script(engine) as client:
        assert await chat_pieces(client) == (list("abcde"), "stop")


async def test_a_failure_has_its_status_before_the_first_token_and_is_an_event_after_it():
    class Fails(Agent):
        async def run(self, params, *, raw_prompt, question):
            assert question != "early", "a private detail"
            await self.chat("assistant", raw_prompt).reply(params, output=True)
            assert question == "change", "a private detail"
            self.set_output("Something else")

    async with serving_script("abc", Fails) as client:
        with pytest.raises(openai.InternalServerError):
            await ask(client, "early", stream=True)
        for read in (chat_pieces(client), response_pieces(client, 9), message_pieces(client, 9)):
            with pytest.raises((openai.APIError, anthropic.APIError), match="no output") as failed:
                await read
            assert "private" not in str(failed.value)
        with pytest.raises(openai.APIError, match="output changed"):
            await chat_pieces(client, "change")
        assert (await ask(client, "change")).choices[0].message.content == "Something else"


async def test_a_policy_whose_thinking_has_no_opening_tag_spoils_only_one_stream():
    async with serving_script("Hm.</think>ab") as client:
        with pytest.raises(openai.APIError, match="output changed"):
            await chat_pieces(client)
        assert await both_ways(client) == (["ab"], "stop")


async def test_a_stop_string_does_not_end_thinking_that_has_no_opening_tag():
    async with serving_script("Hm, so.</think>ab,c") as client:
        for _ in range(2):
            assert (await ask(client, "Hi", stop=",")).choices[0].message.content == "ab"


async def test_a_cut_inside_sentencepieces_bytes_takes_nothing_back():
    pieces = ["a", "\n", "<0xC3>", "<0xA9>", "</s>", "<unk>"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = Bytes().chat_template.replace("<|im_end|>", "</s>")
    async with serving_script(Typist(lambda *_: [0, 2, 3, 2, 3, 4], tokenizer)) as client:
        assert (await both_ways(client, max_tokens=4))[0] == ["a", "\ufffd" * 3]


def test_the_later_of_a_mark_and_set_output_wins_and_two_marks_at_once_are_refused():
    class Marks(Agent):
        async def run(self, params, *, question):
            first, second = (self.chat(role, question) for role in ("first", "second"))
            if question == "race":
                await asyncio.gather(*(chat.reply(params, output=True) for chat in (first, second)))
            self.set_output("early")
            await first.reply(params, output=True)
            await second.reply(params)

    assert run_agent(Marks, {"question": "Hi"}, ["one", "two"]).output == "one"
    with pytest.raises(AssertionError, match="Two replies with output=True"):
        run_agent(Marks, {"question": "race"}, "one")


async def test_the_embedded_engine_streams_what_it_samples_unstreamed(trained):
    keys = ["agent=single_turn_agent", "sampling.max_tokens=40"]
    async with open_team(trained("two_adapters"), overrides=keys) as team:
        whole = await team.run(question="Hi")
    async with open_team(trained("two_adapters"), overrides=keys) as team, served(team) as client:
        pieces, _ = await chat_pieces(client)  # the first call of each has the same seed
    assert len(pieces) > 5 and "".join(pieces) == whole.output


@asynccontextmanager
async def provider(*streams):
    """Answers each request with the next list of deltas. None breaks the stream off."""
    requests, waiting = [], list(streams)

    async def handle(http):
        requests.append(await http.json())
        usage = {"prompt_tokens": 7, "completion_tokens": 2}
        deltas = waiting.pop(0)
        if not requests[-1].get("stream"):
            message = {"content": "".join(delta["content"] for delta in deltas)}
            return web.json_response({"choices": [{"message": message}], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        for delta in deltas:
            if delta is None:
                return response
            if isinstance(delta, asyncio.Event):
                await delta.wait()
                continue
            event = json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=False)
            await response.write(f": alive\n\ndata: {event}\r\n\r\n".encode())
        ending = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
        await response.write(f"data: {json.dumps(ending)}\n\ndata: [DONE]\n\n".encode())
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        api = {"base_url": f"http://127.0.0.1:{runner.addresses[0][1]}/v1"}
        yield {"model": "remote", "api": api}, requests
    finally:
        await runner.cleanup()


def says(*pieces):
    return [{"content": piece} if isinstance(piece, str) else piece for piece in pieces]


async def test_a_team_of_api_policies_is_served_from_its_config_and_streams():
    seen = asyncio.Event()
    function = {"name": "add", "arguments": '{"a": 1,'}
    call = says(
        {"reasoning": "H"},
        {"reasoning": "m"},
        {"tool_calls": [{"index": 0, "id": "c1", "function": function}]},
        {"tool_calls": [{"index": 0, "id": "", "function": {"arguments": ' "b": 2}'}}]},
    )
    async with (
        provider(call, says("It\u2028is", seen, " 3")) as (config, requests),
        open_team(config, agent=Calculates) as team,
        served(team) as client,
    ):
        options = {"max_tokens": 50, "stream_options": {"include_usage": True}}
        stream = await ask(client, "Hi", stream=True, **options)
        await anext(stream)
        assert (await anext(stream)).choices[0].delta.content == "It\u2028is"
        seen.set()
        rest = [chunk async for chunk in stream]
    assert rest[0].choices[0].delta.content == " 3"
    assert (rest[-1].usage.prompt_tokens, rest[-1].usage.completion_tokens) == (14, 4)
    assert [request["max_tokens"] for request in requests] == [50, 48]
    _, said, result = requests[1]["messages"]
    assert (said["reasoning"], result["tool_call_id"], result["content"]) == ("Hm", "c1", "3")


async def test_an_api_that_fails_halfway_is_asked_again_and_nothing_is_sent_twice():
    seen = asyncio.Event()

    async def read(client):
        seen.clear()
        text = ""
        async for chunk in await ask(client, "Hi", stream=True):
            text += chunk.choices[0].delta.content or ""
            seen.set()
        return text

    broken = says("ab", seen, None)
    async with (
        provider(broken, says("a", "bc", "d"), broken, says("other")) as (config, _),
        open_team(config) as team,
        served(team) as client,
    ):
        assert await read(client) == "abcd"
        with pytest.raises(openai.APIError, match="output changed"):
            await read(client)


async def test_an_api_that_hangs_times_out_and_one_that_cannot_stream_is_not_asked_to():
    async with provider(says(asyncio.Event()), says("a", "b")) as (config, _):
        keys = ["api.timeout=0.05", "rollout.retries=0"]
        async with open_team(config, overrides=keys) as team, served(team) as client:
            with pytest.raises(openai.InternalServerError, match="502"):
                await chat_pieces(client)
        config["api"]["drop_fields"] = ["stream"]
        async with open_team(config) as team, served(team) as client:
            assert await chat_pieces(client) == (["ab"], "stop")


async def test_without_a_tokenizer_a_named_output_is_cut_by_words():
    class Names(Agent):
        async def run(self, params, *, raw_prompt):
            self.set_output(await self.chat("assistant", raw_prompt).reply(params))

    async with (
        provider(*[says("one  two\nthree")] * 2) as (config, _),
        open_team(config, agent=Names) as team,
        served(team) as client,
    ):
        assert await chat_pieces(client, max_tokens=2) == (["one  two"], "length")
        assert await chat_pieces(client, max_tokens=3) == (["one  two\nthree"], "stop")


async def test_an_evaluation_reports_and_stores_the_tokens_of_an_api(tmp_path):
    async with provider(says("4"), says("5"), says("6")) as (config, _):
        config |= {"out": tmp_path, "data": {"eval": [{"prompt": "2 + 2?", "answer": "4"}] * 2}}
        metrics = (await in_thread(evaluate, config)).metrics
        async with open_team(tmp_path) as team:  # its folder names the same team
            assert (await team.run(question="3 + 3?")).output == "6"
    used = [metrics[f"eval/tokens/{kind}/api/default"] for kind in ("prompt", "completion")]
    assert used == [14, 4]
    assert [r.calls["api/default"].prompt_tokens for r in read_rollouts(tmp_path)] == [7, 7]
