"""Turns a record in verl's, slime's, ShareGPT's or the plain layout into an agent's row."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentsdk.common.limits import ROW
from agentsdk.content import images_in, text_of
from agentsdk.data.cells import Row, decoded, in_schema_order, is_blank, plain
from agentsdk.data.chats import bare_text, conversation, read_chat, tidy_column, with_system
from agentsdk.data.images import TAG, column_images, other_image_columns, place_images
from agentsdk.errors import DataError
from agentsdk.images import ImageError

# In each, the first that a row has is used.
PROMPT_COLUMNS = ("raw_prompt", "prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "ground_truth", "label")
_NAME_COLUMNS = ("agent_name", "data_source")
_NESTED_COLUMNS = ("reward_model", "extra_info", "metadata", "tools")
KNOWN_COLUMNS = frozenset(PROMPT_COLUMNS + ANSWER_COLUMNS + _NAME_COLUMNS + _NESTED_COLUMNS)
_RESERVED_COLUMNS = ("self", "sampling_params")
MEDIA_COLUMNS = {
    name: f"<{kind}>" for kind in ("image", "video", "audio") for name in (f"{kind}s", kind)
}
"""With the tag that stands for each in a prompt."""

# A text that starts with a turn's header or has a reply's. Any other may only mention a token.
_TEMPLATE = re.compile(
    r"\A\s*(?:<s>|<bos>|<\|begin\w*\|>)?"
    r"<(?:\|(?:im_start|start_header_id|start|user)\||start_of_turn)>"
    r"|<\|(?:im_start|start_header_id|start)\|>assistant|<\|assistant\|>|<start_of_turn>model"
    r"|<｜User｜>|\[/INST\]"
)
_STARTED_REPLY = re.compile(r"(?:\nAssistant:[^\n]*\s*(?:<think>)?|\n<think>)\s*$")


@dataclass(frozen=True)
class Columns:
    """What the `data.*` keys say about the rows. None is a key that the user has not set.

    Where a key is not set, rows that could be read in two ways are refused.
    """

    prompt: tuple[str, ...] | None = None
    answer: tuple[str, ...] | None = None
    templated: bool | None = None
    whole_chats: bool = False
    """The messages are meant to be used whole, even if they end with a reply."""
    images: tuple[str, ...] = ()
    images_are_named: bool = False
    """By the user, so that `images` is not only the usual names."""
    folder: Path | None = None
    """Where the paths of images start. None for a row that may come from anyone: none is opened."""

    @property
    def named(self) -> list[str]:
        """The user's own names for the prompt and the answer."""
        return [column_name(name) for name in (self.prompt or ()) + (self.answer or ())]

    def is_prompt(self, name: str) -> bool:
        return column_name(name) in map(column_name, self.prompt or PROMPT_COLUMNS)

    def is_answer(self, name: str) -> bool:
        return column_name(name) in map(column_name, self.answer or ANSWER_COLUMNS)


def make_row(record: object, place: str, columns: Columns) -> Row:
    """A fresh row, or a DataError that starts with `place`.

    Run folders store a fingerprint of what this gives, so new steps belong in `finish_row`.
    """
    with _at(place):
        ROW.check(record)
        written = plain(record)
        row = _columns(written)
        _add_prompt(row, _named(columns.prompt, written) or PROMPT_COLUMNS, columns.whole_chats)
        if columns.answer is None and not columns.whole_chats:
            _refuse_two_answers(row)
        _add_answer(row, _named(columns.answer, written))
    return row


def finish_row(row: Row, place: str, columns: Columns) -> Row:
    """Complete and check a row of `make_row`, in place."""
    with _at(place):
        is_prompt_column = "prompt" in row and row.get("raw_prompt") == row["prompt"]
        images = column_images(row, columns.images)
        if "raw_prompt" in row:
            is_chat = is_prompt_column or "messages" in row
            prompt = place_images(read_chat(row["raw_prompt"]), images)
            row["raw_prompt"] = with_system(prompt, row) if is_chat else prompt
        elif messages := conversation(row, images):
            row["raw_prompt"] = plain(messages)
            if not columns.whole_chats:  # `sft` reads the chat itself, and more strictly
                row["messages"] = messages
        else:
            return row
        if not columns.whole_chats:
            _split_last_reply(row, is_prompt_column)
            if columns.prompt is None:
                _refuse_unseen_question(row)
        _refuse_media(row, columns)
        _refuse_unseen_images(row, columns)
        _check_template(row["raw_prompt"], columns.templated)
    return row


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise DataError(f"{place}: {ROW.too_deep()}.") from None
    except ValueError as error:
        raise DataError(f"{place}: {error}.") from error
    except ImageError as error:
        raise ImageError(f"{place}: {error}") from error


def column_name(name: str) -> str:
    """A known name in its usual spelling; any other as it is."""
    usual = "_".join(name.lower().replace("-", " ").split())
    return usual if usual in KNOWN_COLUMNS else name


def _columns(record: Any) -> Row:
    if not isinstance(record, dict):
        raise ValueError(f"a row must map column names to values, but this is {record!r:.40}")
    row: Row = {}
    for written, value in record.items():
        if not isinstance(written, str):
            raise ValueError(f"the column name {written!r} is not text")
        name = column_name(written)
        if name in _RESERVED_COLUMNS:
            raise ValueError(f"the column {name!r} clashes with an argument of `run`. Rename it")
        if name in KNOWN_COLUMNS and is_blank(value):
            continue
        if name in row:
            raise ValueError(f"two columns are named {name!r}, if case and spaces are ignored")
        row[name] = _cell(name, value)
    return row


def _cell(name: str, value: Any) -> Any:
    if name == "agent_name" and not isinstance(value, str):
        raise ValueError(f"agent_name must be text, not {value!r:.40}")
    if name in _NAME_COLUMNS and isinstance(value, str):
        return value.strip()
    if name in _NESTED_COLUMNS:
        value = decoded(value, name)
    if name == "tools" and isinstance(value, list):
        return [in_schema_order(decoded(tool, name)) for tool in value]
    return value


def _named(names: tuple[str, ...] | None, record: Row) -> tuple[str, ...]:
    """Those of the user's columns that the record has. Even an empty one hides the usual ones."""
    present = set(map(column_name, record))
    return tuple(name for name in map(column_name, names or ()) if name in present)


def _add_prompt(row: Row, names: tuple[str, ...], whole_chats: bool) -> None:
    """Prefer a column with no reply: data often has the bare problem beside a solved chat."""
    prompts = []
    for name in names:
        if not is_blank(row.get(name)):
            prompts.append(tidy_column(row, name))
            if whole_chats or prompts[-1][-1]["role"] != "assistant":
                row["raw_prompt"] = prompts[-1]
                return
    if prompts:
        row["raw_prompt"] = prompts[0]


def _split_last_reply(row: Row, is_prompt_column: bool) -> None:
    """A chat that ends with a reply holds the solution, which the policy must not see."""
    prompt = row["raw_prompt"]
    if prompt[-1]["role"] == "assistant" and is_prompt_column:
        raise ValueError(
            "the prompt ends with an assistant's message. If that is the solution, name the column "
            "`messages`. If it is the start of the reply, remove it and use the agent's `prefill`"
        )
    while prompt and prompt[-1]["role"] == "assistant":
        if solution := prompt.pop()["content"]:
            row.setdefault("answer", solution)
    if not prompt:
        raise ValueError("the chat has a reply, but nothing before it")


def _refuse_unseen_question(row: Row) -> None:
    """Beside a `question`, a `prompt` may be only an instruction or a template's name."""
    for name in ("question", "problem"):
        if isinstance(row.get(name), str):
            shown = "".join(text_of(message["content"]) for message in row["raw_prompt"])
            if bare_text(row[name]) not in bare_text(shown):
                used = next(other for other in PROMPT_COLUMNS[1:] if other in row)
                raise ValueError(
                    f"the model would see {used!r}, which does not contain the row's {name!r}. Say "
                    f"which column is the prompt, as in data.columns.prompt={name}"
                )


def _refuse_media(row: Row, columns: Columns) -> None:
    """The model would have to answer without what a tag stands for."""
    for name, tag in MEDIA_COLUMNS.items():
        if name not in row or not any(tag in text_of(m["content"]) for m in row["raw_prompt"]):
            continue
        problem = f"the prompt has {tag} and the row has the column {name!r}"
        if tag != TAG and row[name]:
            raise ValueError(f"{problem}, but only text and images reach the model")
        if tag != TAG or name not in columns.images or column_images(row, columns.images):
            continue
        if row[name]:
            raise ValueError(
                f"{problem}, but {row[name]!r:.60} is not an image, a data URL or an image's file"
            )
        if row[name] != [] and not any(images_in(row["raw_prompt"])):  # [] is meant to have none
            raise ValueError(f"{problem}, but it is empty. Add the image, or remove the tag")


def _refuse_unseen_images(row: Row, columns: Columns) -> None:
    """Under another name, an image may be the question's, or may as well be the solution."""
    if columns.images_are_named or not columns.images or columns.folder is None:
        return
    is_meant_to_have_none = any(name in row and not row[name] for name in columns.images)
    if is_meant_to_have_none or any(images_in(row["raw_prompt"])):
        return
    if names := other_image_columns(row, columns.folder):
        raise ValueError(
            f"the model would not see the image in {names[0]!r}. Say which columns it is shown, as "
            f"in data.columns.images={','.join(names)}, or set data.columns.images=[] for none"
        )


def _check_template(prompt: list[Row], templated: bool | None) -> None:
    text = prompt[0]["content"] if len(prompt) == 1 else None
    if templated:
        if not isinstance(text, str):
            raise ValueError("with data.templated, a prompt must be one message, of text alone")
        prompt[0]["templated"] = True
    elif templated is None and isinstance(text, str) and "templated" not in prompt[0]:
        found = _TEMPLATE.search(text) or _STARTED_REPLY.search(text[-200:])
        if found:
            raise ValueError(
                f"the prompt holds {found[0].strip()!r:.40}, as if it had a chat template already. "
                "Set data.templated=true to use prompts as they are, or data.templated=false to "
                "put the model's template around them"
            )


def _refuse_two_answers(row: Row) -> None:
    """verl's data has a place of its own for the reference, so other columns do not rival it."""
    if not is_blank(_verl_answer(row)) or "reward_model.ground_truth" in row:
        return
    names = [name for name in ANSWER_COLUMNS if name in row]
    for other in names[1:]:
        if str(row[other]).strip() != str(row[names[0]]).strip():
            raise ValueError(
                f"{names[0]!r} and {other!r} differ. Say which column is the reference answer, as "
                f"in data.columns.answer={names[0]}"
            )


def _verl_answer(row: Row) -> Any:
    reward_model = row.get("reward_model")
    return reward_model.get("ground_truth") if isinstance(reward_model, dict) else None


def _add_answer(row: Row, named: tuple[str, ...]) -> None:
    """Set `answer`. A column of that name that is not the reference becomes `original_answer`."""
    source = next((name for name in named or ANSWER_COLUMNS if not is_blank(row.get(name))), None)
    answer = row[source] if source else None
    if not named and not is_blank(_verl_answer(row)):
        source, answer = "reward_model", _verl_answer(row)
    if source != "answer" and "answer" in row:
        row.setdefault("original_answer", row["answer"])
    if source is None:
        row.pop("answer", None)
    else:
        row["answer"] = answer
