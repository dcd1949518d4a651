import json
import shutil
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest
from tokenizers import Tokenizer, decoders, models

from agentsdk.errors import ConfigError, RunError
from agentsdk.viewer import run as run_module
from agentsdk.viewer import serve
from agentsdk.viewer.queries import SampleQuery, Search
from agentsdk.viewer.run import RunView
from agentsdk.viewer.tokens import spell
from tests.sdk.viewer.runs import TOKENIZER, open_run, plain_group


def fetch(url, path, **headers):
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode(), response.headers


def pages(folder, **search):
    view, rest = RunView(folder, "run"), {}
    while rest is not None:
        page = view.groups(Search(**search, **rest))
        rest = page["next"]
        yield page["groups"]


def matching(folder, **search):
    groups = [group for page in pages(folder, **search) for group in page]
    return [r["rollout_id"] for group in groups for r in group["rollouts"] if r["matches"]]


@pytest.mark.parametrize(("seconds", "sizes"), [(60, [25, 16]), (0, [1, 20, 20])])
def test_pages_give_each_group_once_newest_first(run_folder, monkeypatch, seconds, sizes):
    monkeypatch.setattr(run_module, "SEARCH_SECONDS", seconds)
    found = list(pages(run_folder))
    assert [len(page) for page in found] == sizes
    groups = [group for page in found for group in page]
    assert [group["row"] for group in groups] == [40, *range(20, 40), *range(20)]
    assert [group["prompt"] for group in groups[:2]] == ["Add 2 and é.", "Question 20?"]


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({"status": "failed"}, ["c"]),
        ({"min": 0.2, "max": 0.5}, ["a"]),
        ({"step": 3, "role": "solver"}, ["a", "b"]),
        ({"step": 3, "role": "solver", "max": 0}, ["b"]),
        ({"text": "answer 7.1"}, ["0-7-1"]),
        ({"text": 'say "NÉ"'}, ["b"]),
        ({"text": "keyerror"}, ["c"]),
        ({"text": "let me think"}, ["a"]),
        ({"text": "judge it", "role": "solver"}, []),
        ({"text": "content"}, []),
        ({"evaluation": True}, ["0-900-0", "0-900-1"]),
    ],
)
def test_filters(run_folder, search, expected):
    assert matching(run_folder, **search) == expected


def test_groups_that_interleave_and_cross_row_groups_stay_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("agentsdk.store.parquet._ROW_GROUP_TOKENS", 1)
    (a0, a1), (b0, b1) = plain_group(1, 0), plain_group(1, 1)
    a0.samples = []
    with open_run(tmp_path, "eval") as run:
        run.write_rollouts(1, [a0, b0, b1, a1])
        run.write_rollouts(2, plain_group(2, 2))
    (page,) = pages(tmp_path)
    assert [group["prompt"] for group in page] == ["Question 0?", "Question 1?", "Question 2?"]
    content = RunView(tmp_path, "run").sample(
        SampleQuery(step=1, group="0-0", rollout="0-0-1", sample=0)
    )
    assert content["messages"][1]["content"] == "Answer 0.1" and content["pieces"] is None


def test_a_step_that_is_written_again_is_read_again(tmp_path):
    with open_run(tmp_path) as run:
        for row in (5, 6):
            run.write_rollouts(1, plain_group(1, row))
            assert matching(tmp_path) == [f"0-{row}-0", f"0-{row}-1"]


def test_spelling_joins_split_characters_and_keeps_leading_spaces():
    by_byte = TOKENIZER.backend_tokenizer
    ids = by_byte.encode("é😀!").ids
    assert spell(ids, by_byte) == ["", "é", "", "", "", "😀", "!"]
    assert spell(ids[:1], by_byte) == ["\ufffd"]
    stray = ids[1:2] * 71
    assert "".join(spell(stray + ids, by_byte)) == by_byte.decode(stray + ids)
    by_word = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    by_word.decoder = decoders.Metaspace()
    assert spell([0, 1, 0], by_word) == ["a", " b", " a"]
    fallback = Tokenizer(models.BPE({"<0xC3>": 0, "<0xA9>": 1, "a": 2}, [], byte_fallback=True))
    fallback.decoder = decoders.ByteFallback()
    assert spell([0, 1, 0, 2], fallback)[:2] == ["", "é"]  # then a stray byte, which is no error


def test_a_link_out_of_the_run_folder_is_not_followed(run_folder, tmp_path):
    copy = shutil.copytree(run_folder, tmp_path / "copy")
    for name in ("metrics.jsonl", "rollouts/step-000003.parquet"):
        (copy / name).unlink()
        (copy / name).symlink_to(run_folder / name)
    for ask in (RunView(copy, "run").metrics, lambda: matching(copy)):
        with pytest.raises(RunError, match="outside the run folder"):
            ask()


def test_only_the_page_is_served_and_only_by_its_own_name(url):
    assert urlsplit(url).hostname == "127.0.0.1"
    status, _, headers = fetch(url, "/", Host="localhost:9")
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert fetch(url, "/api/run", Host="localhost.example")[0] == 403
    for path in ("/config.json", "/../server.py", "/%2e%2e/server.py"):
        assert fetch(url, path)[0] == 404


def test_replies_are_strict_json_and_bad_queries_are_explained(url):
    def ask(name, **query):
        status, text, _ = fetch(url, f"/api/{name}?{urlencode(query)}")
        return status, json.loads(text, parse_constant=pytest.fail)

    _, sample = ask("sample", step=3, group="team", rollout="b", sample=0)
    assert sample["logprobs"][:3] == [-0.693147, None, -5.0]
    assert ask("group", step=1, group="x") == (404, {"error": "There is no group 'x' in step 1."})
    status, body = ask("groups", step="last")
    assert status == 400 and body["error"].startswith("step:")


def test_a_wrong_folder_or_a_taken_port_is_a_clear_error(url, run_folder, tmp_path):
    with pytest.raises(ConfigError, match="is not a run folder"):
        serve(tmp_path)
    with pytest.raises(ConfigError, match="Cannot listen on port"):
        serve(run_folder, urlsplit(url).port)
