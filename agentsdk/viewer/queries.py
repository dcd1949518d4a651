"""What the page may ask for."""

from pydantic import BaseModel, Field

from agentsdk.records import Status


class Search(BaseModel):
    """With `role`, the reward bounds and the text apply to that role's chats."""

    evaluation: bool = False
    step: int | None = None
    role: str | None = None
    status: Status | None = None
    min: float | None = None
    max: float | None = None
    text: str | None = None
    from_step: int | None = None
    from_group: int = Field(0, ge=0)

    def allows(self, reward: float | None) -> bool:
        if reward is None:
            return self.min is None and self.max is None
        return (self.min is None or reward >= self.min) and (self.max is None or reward <= self.max)


class GroupQuery(BaseModel):
    evaluation: bool = False
    step: int
    group: str


class SampleQuery(GroupQuery):
    rollout: str
    sample: int = Field(ge=0)
