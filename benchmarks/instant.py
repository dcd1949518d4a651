"""A model with one token a word, and a fake vLLM server that answers at once.

Benchmarks of agentsdk's own cost use them. The server is another process, so its CPU time does not
count. Its replies have every field that vLLM's have, and differ from seed to seed.
"""

import asyncio
import itertools
import multiprocessing
import random
import resource
import socket
import tempfile
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime

import orjson
from aiohttp import web

WORDS = [f"w{number}" for number in range(30_000)]
CALL = ["<tool_call>", '{"name":"look","arguments":{"page":"w1"}}', "</tool_call>"]
VOCABULARY = [*WORDS, *CALL, "system", "user", "assistant", "tool", "<start>", "<end>"]
TEMPLATE = (
    "{% if tools %}<start> system {{ tools | tojson }} <end> {% endif %}"
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }} "
    "{% for call in m.tool_calls %}<tool_call> {{ call.function | tojson }} </tool_call> "
    "{% endfor %}<end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
TEMPLATE_TOKENS = 5
"""Those around the words of a prompt with one message."""
PROCESSES = multiprocessing.get_context("spawn")
_STARTS = 200_000  # how many different replies there are
_LONGEST_REPLY = 16_384


def save_model(folder):
    """A config and a tokenizer. No weights are needed."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    ids = {word: token for token, word in enumerate(VOCABULARY)}
    backend = Tokenizer(models.WordLevel(ids, unk_token=WORDS[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<start>", "<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=1 << 20).save_pretrained(folder)


def random_words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def completions(ending):
    """A function from a request to its reply: `max_tokens` tokens, the last of them `ending`."""
    rng = random.Random(0)
    ending = [VOCABULARY.index(word) for word in ending]
    text = rng.choices(range(len(WORDS)), k=_STARTS + _LONGEST_REPLY)
    # As in vLLM, a logprob is a float32 that is printed as a float64.
    values = [-rng.getrandbits(24) / 2**22 for _ in VOCABULARY]
    labels = [f"token_id:{token}" for token in range(len(VOCABULARY))]
    tops = [{label: value} for label, value in zip(labels, values, strict=True)]

    def complete(request):
        start, count = (request.get("seed") or 0) % _STARTS, request["max_tokens"]
        ids = (text[start : start + count] + ending)[-count:]
        logprobs = {
            "text_offset": list(range(0, 7 * count, 7)),
            "token_logprobs": [values[token] for token in ids],
            "tokens": [labels[token] for token in ids],
            "top_logprobs": [tops[token] for token in ids],
        }
        if count == 1:  # the engine's probes at start, which compare two such replies
            ids, logprobs = [0], {"token_logprobs": [-1.0]}
        choice = {
            "index": 0,
            "text": " ".join([VOCABULARY[token] for token in ids]),
            "logprobs": logprobs,
            "finish_reason": "stop",
            "stop_reason": ids[-1],
            "token_ids": ids,
            "prompt_logprobs": None,
            "prompt_token_ids": request["prompt"],
        }
        names = {"id": "0", "object": "text_completion", "created": 0, "model": request["model"]}
        return orjson.dumps(names | {"choices": [choice]})

    return complete


def _serve(listener, model, ending, hold):
    reply_to = completions(ending)
    waiting, released = itertools.count(1), asyncio.Event()

    async def complete(http):
        request = orjson.loads(await http.read())
        if hold and hold.value and request["max_tokens"] > 1:
            if next(waiting) == hold.value:
                released.set()
            await released.wait()
        body = reply_to(request)
        return web.Response(body=body, content_type="application/json")

    async def models(http):
        return web.json_response({"data": [{"id": model}]})

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/completions", complete)
    app.add_routes([web.get("/v1/models", models), web.get("/health", models)])
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=1 << 14)


@contextmanager
def instant_server(ending=("<end>",), hold=None):
    """Gives the model's folder and the server's URL. Every reply ends with these words.

    While the shared `hold.value` is above 0, nothing is answered until that many requests wait.
    """
    with tempfile.TemporaryDirectory() as model, socket.create_server(("127.0.0.1", 0)) as listener:
        server = PROCESSES.Process(target=_serve, args=(listener, model, ending, hold), daemon=True)
        server.start()
        try:
            save_model(model)
            yield model, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


def vllm_engine(config):
    """That of this checkout, or of the release that is compared with it."""
    try:
        from agentsdk.runtime.deployment import deployment_here
        from agentsdk.runtime.engines.vllm import VllmEngine

        return VllmEngine(config, deployment_here(config, "rollout").groups["default"])
    except ModuleNotFoundError:  # as in 0.1
        from agentsdk.engines.vllm import VllmEngine

        return VllmEngine(config, config.bases()[0])


@asynccontextmanager
async def open_runner(config, agent):
    from agentsdk.runner.runner import Runner

    engine = vllm_engine(config)
    runner = Runner(config, {"default": engine}, agent=agent, started=datetime.now())
    async with engine, runner:
        yield runner
