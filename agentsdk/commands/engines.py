"""Opens the engines and the runner of a command that trains nothing."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime

from agentsdk.agent.agent import Agent
from agentsdk.common.threads import in_thread
from agentsdk.config import Base, Config
from agentsdk.config.needs import needs_engine
from agentsdk.engines import open_engine
from agentsdk.engines.base import Engine, NoEngine
from agentsdk.memory import plan_memory
from agentsdk.models.devices import find_device
from agentsdk.runner.runner import Runner
from agentsdk.runner.workers import open_runner
from agentsdk.store.steps import SavedStep


@asynccontextmanager
async def open_policies(
    config: Config, agent: type[Agent] | None, started: datetime, saved: SavedStep | None = None
) -> AsyncIterator[Runner]:
    """A runner on the config's models, or on the weights of a kept step."""
    restored = saved.restored if saved else []
    plan = await in_thread(lambda: plan_memory(config, trains=False))
    plan.check()
    config = plan.config
    bases = [(base, await _engine(config, base, saved)) for base in config.bases()]
    engines: dict[str, Engine] = {name: engine for base, engine in bases for name in base}
    # Before any weights load, so that a bad agent or template is reported at once.
    Runner(config, engines, agent=agent, started=started)
    async with AsyncExitStack() as stack:
        stack.enter_context(plan.advising())
        for _, engine in bases:
            await stack.enter_async_context(engine)
        if saved and restored:
            from agentsdk.models.saved import saved_weights

            for name in restored:
                weights = saved_weights(saved, name)
                await engines[name].update_weights(name, weights, saved.version(name))
        yield await stack.enter_async_context(open_runner(config, engines, agent, started))


async def _engine(config: Config, base: Base, saved: SavedStep | None) -> Engine:
    if not needs_engine(config, base, trains=False):
        return NoEngine()
    served = _as_served(base, saved.restored if saved else [])
    # In bfloat16, a model with float32 weights rounds differently from one that was cast.
    if saved and saved.shared_its_model and base.engine.deterministic and base.trains_all_weights:
        from agentsdk.models.saved import load_saved

        model = await in_thread(load_saved, saved, base.name, find_device(config.trainer.device))
        return open_engine(config, served, model=model)
    return open_engine(config, served)


def _as_served(base: Base, restored: list[str]) -> Base:
    """Only a restored policy takes weights. An adapter that was never trained changes nothing."""
    frozen = base.frozen()
    return Base(
        {name: policy if name in restored else frozen[name] for name, policy in base.items()}
    )
