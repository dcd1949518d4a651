"""An OpenAI-compatible endpoint that the policy answers and the rollout records."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Endpoint:
    """For any OpenAI-compatible client or child process. The key dies with its rollout."""

    base_url: str
    api_key: str = field(repr=False)
