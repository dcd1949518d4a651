"""Who spoke when in a rollout, across its chats."""

from typing import TypedDict

from agentsdk.records import GROUP_SCOPE, Rollout, Sample, stored_replies


class Said(TypedDict):
    """One message that a policy wrote. With `extend`, it has several turns."""

    sample: int
    message: int | None
    """None in a sample that was built from ids."""
    turns: list[int]
    asked: int | None
    """None where the order was not stored."""


def timeline(rollout: Rollout) -> list[Said]:
    """In the order of asking, or else of the samples. The group's judge speaks after all others."""
    said = [each for place, sample in enumerate(rollout.samples) for each in _said(place, sample)]
    ordered = all(each["asked"] for each in said)

    def moment(each: Said) -> tuple[bool, int | None]:
        judges = rollout.samples[each["sample"]].chat_id.startswith(GROUP_SCOPE)
        return judges, each["asked"] if ordered else 0

    return sorted(said, key=moment)


def _said(place: int, sample: Sample) -> list[Said]:
    turns = list(range(len(sample.turns)))
    if not sample.messages:
        return [Said(sample=place, message=None, turns=[turn], asked=None) for turn in turns]
    replies = stored_replies(sample)
    by_message: dict[int, Said] = {}
    for number, message in enumerate(replies):
        asked = sample.reply_order[number] if len(sample.reply_order) == len(replies) else None
        said = by_message.setdefault(
            message, Said(sample=place, message=message, turns=[], asked=asked)
        )
        said["turns"] += turns[number : number + 1]
    return list(by_message.values())
