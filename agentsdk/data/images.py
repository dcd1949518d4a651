"""The images of a row: in columns, as in verl's and the Hub's data, or in the parts of messages.

A row passes three steps:

1. `note_images` puts an `Unread` in the place of each image of a record. Nothing is decoded, so
   large data opens quickly, and a file is not copied.
2. `place_images` moves the images of the columns into the chat.
3. `read_images` replaces each `Unread` with its image, when the row is taken.
"""

import base64
import hashlib
import os
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentsdk.content import (
    image_source,
    images_in,
    is_image_object,
    is_image_part,
    join_content,
    pieces_of,
)
from agentsdk.images import Image, ImageError, as_image, is_encoded_image

TAG = "<image>"
_NAMES_AN_IMAGE = re.compile(
    r"\Adata:image/|\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif|hei[cf])\b", re.IGNORECASE
)
_BASE64_START = re.compile(r"[A-Za-z0-9+/]{16}")
_SUGGESTS_IMAGES = re.compile("image|img", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Unread:
    """An image of a row that has not been decoded yet."""

    source: Any
    """What `as_image` takes."""
    place: str

    def __repr__(self) -> str:
        """It goes into the fingerprint of rows from Python."""
        data = self.source if isinstance(self.source, bytes) else str(self.source).encode()
        return f"<image {hashlib.sha256(data).hexdigest()[:32]}>"


def note_images(record: Any, place: str, columns: Sequence[str], folder: Path | None) -> Any:
    """A copy of the record with its images noted, or the record itself if it has none.

    Paths start at `folder`. Without one, no path in a string is opened.
    """
    if not isinstance(record, Mapping):
        return record

    def noted(given: object) -> Image | Unread:
        source = image_source(given)
        if is_image_object(source):
            return _read(Unread(source, place))
        if _is_base64_image(source):
            source = f"data:;base64,{source}"
        if isinstance(source, str) and folder and not source.startswith("data:"):
            source = _find_file(source.strip().removeprefix("file://"), folder, place)
        return Unread(source, place)

    def with_noted_parts(item: Any) -> object:
        if is_image_part(item):
            return item if image_source(item) is None else {"type": "image", "image": noted(item)}
        if _has_image_parts(item):
            return {**item, "content": [with_noted_parts(part) for part in item["content"]]}
        return item

    changed: dict[str, Any] = {}
    for name, cell in record.items():
        is_list = isinstance(cell, list | tuple)
        if name in columns and _is_image(cell, folder):
            changed[name] = noted(cell)
        elif name in columns and any(_is_image(item, folder) for item in _items(cell)):
            changed[name] = [noted(item) for item in _items(cell) if item is not None]
        elif is_list and cell and isinstance(cell[0], dict) and any(map(_has_image_parts, cell)):
            changed[name] = [with_noted_parts(item) for item in cell]
    return {**record, **changed} if changed else record


def _has_image_parts(item: object, depth: int = 2) -> bool:
    """Whether it is a message with one. A tool result of Anthropic's is a part that has parts."""
    content = item.get("content") if isinstance(item, dict) else None
    if not isinstance(content, list) or not depth:
        return False
    return any(is_image_part(part) or _has_image_parts(part, depth - 1) for part in content)


def _is_image(cell: object, folder: Path | None) -> bool:
    """A column named `image` may also hold the name of a container's image."""
    source = image_source(cell)
    if isinstance(source, str):
        is_named = bool(_NAMES_AN_IMAGE.search(source))
        return is_named or _is_base64_image(source) or _is_image_file(source, folder)
    return is_image_object(source) or (bool(source) and isinstance(source, bytes | Path))


def _is_base64_image(source: object) -> bool:
    """Without the header of a data URL, as in VLMEvalKit's tables."""
    start = _BASE64_START.match(source) if isinstance(source, str) else None
    return start is not None and is_encoded_image(base64.b64decode(start[0]))


def _is_image_file(name: str, folder: Path | None) -> bool:
    if folder is None or not _is_file(folder / name):
        return False
    with (folder / name).open("rb") as file:
        return is_encoded_image(file.read(16))


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises for a name that is too long)


def _find_file(name: str, folder: Path, place: str) -> Path:
    if "://" in name:
        raise ImageError(
            f"{place}: the image {name!r:.200} is not opened, since no URL is. Download it, and "
            "give its path. To use the data without its images, set data.columns.images=[]."
        )
    for file in (folder / name, Path(name)):
        if _is_file(file):
            return file.absolute()
    raise ImageError(
        f"{place}: there is no image file {name!r:.200} in {folder.absolute()} or the working "
        "directory. If another column has the images, name it in data.columns.images. To use the "
        "data without them, set that key to []."
    )


def column_images(row: Mapping[str, Any], columns: Sequence[str]) -> list[Any]:
    """The images in these columns of a row, in order."""
    cells = {name: _items(row[name]) for name in columns if name in row}
    if "image" in cells and all(item in cells.get("images", ()) for item in cells["image"]):
        del cells["image"]  # some data keeps both, for readers of either name
    return [item for cell in cells.values() for item in cell if isinstance(item, Image | Unread)]


def _items(cell: object) -> list[Any]:
    """What a cell holds, also where it has a list for each turn."""
    if not isinstance(cell, list | tuple):
        return [cell]
    return [item for part in cell for item in _items(part)]


def other_image_columns(row: Mapping[str, Any], folder: Path) -> list[str]:
    """The columns with images that were not noted. A path counts only under a name that says so.

    With `image_1` comes `image_2`, which may be filled only in other rows.
    """

    def is_image(name: str, item: object) -> bool:
        source = image_source(item)
        if isinstance(source, str):
            is_suggested = bool(_SUGGESTS_IMAGES.search(name))
            return is_suggested and (_is_base64_image(source) or _is_image_file(source, folder))
        return is_image_object(source) or (isinstance(source, bytes) and is_encoded_image(source))

    found = [name for name in row if any(is_image(name, item) for item in _items(row[name])[:1])]
    stems = {name.rstrip(string.digits) for name in found}
    return [name for name in row if name.rstrip(string.digits) in stems] if found else []


def place_images(messages: Sequence[Any], images: Sequence[Any]) -> list[Any]:
    """The chat with the images of the row's columns in their places.

    Those are the parts that name no image, or else the `<image>` tags. Without either, the images
    go before the first user's message.
    """
    present: list[Any] = list(images_in(messages))
    empty_parts = present.count(None)
    if not empty_parts and all(image in present for image in images):
        return list(messages)
    tags = sum(_pieces(message, cut_at_tags=True).count(None) for message in messages)
    if not tags:
        first = next((n for n, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise ValueError("the row has images, but no user's message to put them in")
        opened = {**messages[first], "content": join_content([*images, messages[first]["content"]])}
        return [*messages[:first], opened, *messages[first + 1 :]]

    places = empty_parts or tags
    if places != len(images):
        kind = "image parts without an image" if empty_parts else f"{TAG} tags"
        raise ValueError(f"the chat has {places} {kind}, but the row has {len(images)} images")
    waiting = iter(images)
    placed = []
    for message in messages:
        pieces = _pieces(message, cut_at_tags=not empty_parts)
        content = join_content(next(waiting) if piece is None else piece for piece in pieces)
        placed.append({**message, "content": content})
    return placed


def _pieces(message: Mapping[str, Any], cut_at_tags: bool) -> list[Any]:
    """A message's texts and images, with None for each place of an image. A reply has no places."""
    pieces: list[Any] = []
    for piece in pieces_of(message["content"]):
        if isinstance(piece, str) and cut_at_tags and message["role"] != "assistant":
            first, *others = piece.split(TAG)
            pieces.append(first)
            for text in others:
                pieces += [None, text]
        else:
            pieces.append(piece)
    return pieces


def read_images(row: dict[str, Any]) -> dict[str, Any]:
    """A copy with every image read and checked."""
    images: dict[int, Image] = {}  # one image may stand in a column and in the chat

    def read(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: read(item) for key, item in value.items()}
        if isinstance(value, list):
            return [read(item) for item in value]
        if not isinstance(value, Unread):
            return value
        if id(value) not in images:
            images[id(value)] = _read(value)
        return images[id(value)]

    return dict(read(row))


def _read(image: Unread) -> Image:
    try:
        return as_image(image.source)
    except ImageError as error:
        raise ImageError(f"{image.place}: {error}") from error
