import gzip
import tracemalloc

import pytest

from agentsdk import ConfigError, DataError, load_config, load_rows
from agentsdk.common.limits import ROW, Limit, LimitError

SMALL = Limit("it", size=10, depth=2)


@pytest.mark.parametrize("value", ["x" * 10, [[1]], {"key": "value!"}, [0] * 10])
def test_a_value_at_the_limit_passes(value):
    assert SMALL.check(value) is None


@pytest.mark.parametrize("value", ["x" * 11, b"x" * 11, [[[]]], {"key": "value!!"}, [0] * 11])
def test_a_value_over_the_limit_is_refused(value):
    with pytest.raises(LimitError, match=r"it is .* than the limit"):
        SMALL.check(value)


def test_a_cycle_is_refused():
    row = {}
    row["inner"] = row
    with pytest.raises(DataError, match="row 0: the row is nested deeper than the limit of 64"):
        load_rows([row])


@pytest.mark.parametrize("depth", [65, 100_000])
def test_deep_json_is_refused(tmp_path, depth):
    text = '{"a":' * depth + "1" + "}" * depth
    with pytest.raises(LimitError, match="nested deeper"):
        ROW.parse_json(text)
    (tmp_path / "a.jsonl").write_text("{}\n" + text)
    with pytest.raises(DataError, match="line 2: the row is nested deeper"):
        load_rows(tmp_path / "a.jsonl")


def test_a_huge_line_is_refused(tmp_path):
    line = b'{"prompt": "' + b"x" * ROW.size + b'"}'
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(line, 1))
    with pytest.raises(DataError, match="line 1: the row is larger than the limit of 32 MiB"):
        load_rows(tmp_path / "a.jsonl.gz")


@pytest.fixture
def in_little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2**20


@pytest.mark.parametrize("part", [".a", ' . "a"'])
def test_a_long_dotted_key_is_refused(tmp_path, in_little_memory, part):
    line = f"agent_options{part * 19_500} = 1"
    (tmp_path / "a.toml").write_text(line)
    with pytest.raises(ConfigError, match="nested deeper"):
        load_config(tmp_path / "a.toml")
    with pytest.raises(ConfigError, match="cannot be read"):
        load_config({}, [f"optim={{{line}}}"])


def test_a_large_python_literal_is_read_only_if_it_is_mostly_text(in_little_memory):
    text = "It's long, very long. " * 200_000
    assert load_rows([{"extra_info": repr({"a": text})}])[0]["extra_info"] == {"a": text}
    with pytest.raises(DataError, match=r"row 0: extra_info is not JSON.*too large"):
        load_rows([{"extra_info": "{'a': [" + "0," * 2_000_000 + "]}"}])
