"""Which bases of a training run get a back end, and which get an engine."""

from agentsdk.config.algorithm import SUPERVISED_LOSS
from agentsdk.config.policy import Base
from agentsdk.config.run import Config


def teacher_in_trainer(config: Config) -> str | None:
    """The teacher, unless it has `engine` keys of its own, and so is served by that engine."""
    name = config.algorithm.teacher
    return name if name and "engine" not in config.policies[name].model_fields_set else None


def needs_backend(config: Config, base: Base) -> bool:
    return bool(base.trained) or teacher_in_trainer(config) in base


def needs_engine(config: Config, base: Base) -> bool:
    """False in SFT, and for a teacher that the trainer scores and that has no role to play."""
    if config.algorithm.loss == SUPERVISED_LOSS:
        return False
    teacher = teacher_in_trainer(config)
    return any(name != teacher or config.policies[name].roles for name in base)
