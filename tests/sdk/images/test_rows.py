"""Data with images: verl's layout, the Hub's columns, and message parts."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agentsdk import DataError, load_rows
from agentsdk.config import Config, DataConfig
from agentsdk.content import pieces_of
from agentsdk.data import load_row, parts
from agentsdk_trainers.demonstrations import Demonstrations
from tests.sdk.images.test_chats import PICTURES, A, B

BASE64 = A.data_url.partition(",")[2]


def prompt_of(source, **keys):
    return [pieces_of(message["content"]) for message in load_rows(source, **keys)[0]["raw_prompt"]]


def user(*content):
    return {"role": "user", "content": list(content)}


def jsonl(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def test_verls_parquet(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": "<image>Find x in<image>."}],
        "images": [{"bytes": A.data, "path": None}, {"bytes": B.data, "path": "b.png"}],
        "reward_model": {"ground_truth": "3"},
    }
    plain = row | {"prompt": [{"role": "user", "content": "What is <image>?"}], "images": []}
    pq.write_table(pa.Table.from_pylist([row, plain]), tmp_path / "rows.parquet")
    rows = load_rows(tmp_path / "rows.parquet")
    assert prompt_of(rows) == [[A, "Find x in", B, "."]]
    assert rows.has_images and rows[0]["images"] == [A, B]
    assert rows[1]["raw_prompt"] == plain["prompt"]
    assert prompt_of(rows, limit=1) == prompt_of(rows)  # opened again, it gains no image


def test_a_column_of_the_hub_goes_before_the_question():
    datasets = pytest.importorskip("datasets")
    columns = {"question": ["What?"], "image": [PICTURES[0]], "hint": [PICTURES[1]]}
    table = datasets.Dataset.from_dict(columns)
    (image, text), (hint, again, _) = (
        prompt_of(table, columns={"images": names})[0] for names in ("image", ["hint", "image"])
    )
    assert (image.to_pil().tobytes(), text) == (PICTURES[0].tobytes(), "What?")
    assert hint.to_pil().tobytes() == PICTURES[1].tobytes() and again == image
    assert prompt_of(table, columns={"images": []}) == [["What?"]]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("decoded_image", {"bytes": A.data, "path": None}),
        ("figure", PICTURES[0]),
        ("figures", [A.data]),
        ("img_path", "a.png"),
        ("image_1", BASE64),
    ],
    ids=range(5),
)
def test_an_image_under_another_name_is_not_passed_over(tmp_path, monkeypatch, name, cell):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(A.data)
    row = {"prompt": "What?", name: cell}
    with pytest.raises(DataError, match=f"would not see .* data.columns.images={name},"):
        load_rows([row])
    assert prompt_of([row], columns={"images": name}) == [[A, "What?"]]
    assert prompt_of([row], columns={"images": []}) == [["What?"]]
    assert prompt_of([row | {"image": B}]) == [[B, "What?"]]
    assert prompt_of([row | {"image": None}]) == [["What?"]]
    assert load_row(DataConfig(), row)["raw_prompt"][0]["content"] == "What?"


def test_the_advice_names_numbered_columns_that_only_other_rows_fill():
    with pytest.raises(DataError, match=r"data\.columns\.images=image_1,image_2, or"):
        load_rows([{"question": "Which?", "image_1": A.data, "image_2": None}])


@pytest.mark.parametrize("cell", [BASE64, "0001", "a.png ", ["a.png", None]], ids=range(4))
def test_a_cell_may_be_plain_base64_or_any_name_of_an_images_file(tmp_path, cell):
    for name in ("a.png", "0001"):
        (tmp_path / name).write_bytes(A.data)
    assert prompt_of(jsonl(tmp_path, {"prompt": "What?", "image": cell})) == [[A, "What?"]]


def test_only_the_usual_two_columns_are_one_image_where_they_are_equal():
    assert prompt_of([{"prompt": "?", "images": [A.data], "image": A.data}]) == [[A, "?"]]
    assert prompt_of([{"prompt": "?", "images": [A.data], "image": B.data}]) == [[A, B, "?"]]
    pair = {"prompt": "?", "left": A.data, "right": A.data}
    assert prompt_of([pair], columns={"images": ["left", "right"]}) == [[A, A, "?"]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user({"type": "image"}, "What?")], "images": [PICTURES[0]]},
        {"prompt": [user({"type": "image", "image": PICTURES[0]}, "What?")]},
        {"prompt": [{"type": "image", "image": A.data}, {"type": "text", "text": "What?"}]},
        {"messages": [user({"type": "image_url", "image_url": {"url": A.data_url}}, "What?")]},
        {"messages": [user("<image>What?"), {"role": "assistant", "content": "4"}], "image": A},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": A.data_url},
        {"prompt": "<image>What?", "images": [[A], []]},
        {"prompt": "<image>What?", "problem": "<image>What?", "images": (A.data,)},
        {"prompt": [user({"type": "image", "image": A.data}, "What?")], "images": [A.data]},
    ],
)
def test_the_layouts_of_rows_from_python(row):
    assert prompt_of([row]) == [[A, "What?"]]


def test_a_files_paths_start_at_its_folder_but_a_requests_are_not_opened(tmp_path):
    file = tmp_path / "a.png"
    file.write_bytes(A.data)
    rows = [
        {"prompt": "<image>", "images": ["a.png"]},
        {"prompt": "<image>", "images": [{"image": file.as_uri()}]},
        {"prompt": [user({"type": "image", "path": "a.png"})]},
    ]
    loaded = load_rows(jsonl(tmp_path, *rows))
    assert [pieces_of(row["raw_prompt"][0]["content"]) for row in loaded] == [[A]] * 3
    with pytest.raises(DataError, match="is not opened"):
        load_row(DataConfig(), {"prompt": "What?", "image": str(file)})
    assert load_row(DataConfig(), {"prompt": "What?", "image": file})["image"] == A


def test_a_containers_image_and_a_list_of_attachments_are_no_pictures():
    row = {
        "prompt": "Fix it.",
        "image": "python:3.12",
        "image_url": "https://example.invalid/a.png",
        "files": [{"type": "image", "path": "a.png"}],
    }
    rows = load_rows([row])
    assert not rows.has_images and row.items() <= rows[0].items()


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "<image><image>", "images": [A.data_url]}, "2 <image> tags, but the row has 1"),
        ({"prompt": [user({"type": "image"})]}, "1 image parts without an image"),
        ({"prompt": "What?", "image": "gone.png"}, "no image file 'gone.png'"),
        ({"prompt": "What?", "image": "https://example.invalid/a.png"}, "is not opened"),
        ({"prompt": "What?", "image": "https://example.invalid/a.png?w=9"}, "is not opened"),
        ({"prompt": "What?", "images": '["a.png", "b.png"]'}, "no image file"),
        ({"prompt": "What?", "image": "a" * 300 + ".png"}, "no image file"),
        ({"prompt": "What?", "image": A.data_url[:102]}, "damaged"),
        ({"prompt": "<image>What?", "image": None}, "but it is empty"),
        ({"prompt": "<image>What?", "image": ""}, "but it is empty"),
        ({"prompt": "<image>", "image": "cat"}, "'cat' is not an image"),
        ({"prompt": "<video>", "videos": ["a.mp4"]}, "only text and images"),
    ],
)
def test_a_bad_row_is_named_at_the_start(tmp_path, row, reason):
    with pytest.raises(DataError, match=rf"(?s)line 2.*{reason}"):
        load_rows(jsonl(tmp_path, {"prompt": "Fine."}, row))


def test_large_data_reads_an_image_only_when_its_row_is_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "CHECKED_ROWS", 0)
    (tmp_path / "a.png").write_bytes(b"not yet")
    rows = load_rows(jsonl(tmp_path, {"prompt": "What?", "image": "a.png"}))
    (tmp_path / "a.png").write_bytes(A.data)
    assert rows[0]["image"] == A


def test_the_fingerprint_of_rows_from_python_follows_their_images():
    def fingerprint(image):
        return load_rows([{"prompt": "What?", "image": image}]).fingerprint

    assert fingerprint(PICTURES[0]) == fingerprint(PICTURES[0].copy()) != fingerprint(PICTURES[1])
    assert fingerprint(A.data) == fingerprint(A.data) != fingerprint(B.data)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user({"type": "image"}, "What?")], "completion": "<image>", "image": A},
        {"messages": [user("<image>What?"), {"from": "gpt", "value": "<image>"}], "images": [A]},
    ],
)
def test_sft_reads_the_same_layouts(row):
    given = Demonstrations(Config(model="m", data={"train": [row]}), "train")
    ((_, demonstration),) = given.numbered([0])
    assert [pieces_of(m["content"]) for m in demonstration.chat.messages] == [
        [A, "What?"],
        ["<image>"],
    ]
