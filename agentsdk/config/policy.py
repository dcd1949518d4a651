"""The keys that say which model plays a role: at the top level, and under `policies.NAME`."""

from typing import Any, Literal

from pydantic import Field, model_validator

from agentsdk.config.adapters import adapter_keys, is_adapter
from agentsdk.config.engine import ApiConfig, EngineConfig
from agentsdk.config.section import Section

DEFAULT_POLICY = "default"


class LoraConfig(Section):
    rank: int = Field(16, ge=1)
    """Rank of the adapter."""
    alpha: float = Field(32.0, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    targets: tuple[str, ...] = ()
    """Names of the layers to adapt. By default every linear layer but the output."""


class ModelKeys(Section):
    model: str
    """A Hub name, or the folder of a model or an adapter. With `api`, the endpoint's model name."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, in transformers and in vLLM."""
    context_length: int | None = Field(None, ge=2)
    """Tokens a chat. By default the model's own limit."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's template."""
    chat_template_kwargs: dict[str, Any] = {}
    """The template's switches, such as `enable_thinking`."""
    response_template: str | None = None
    """A JSON file that describes a reply format, as a transformers response template."""
    history: Literal["append", "template"] = "append"
    """`append` keeps earlier turns as sampled; `template` lets the template drop their thinking."""
    lora: LoraConfig | None = None
    """Train an adapter on the frozen model in place of its weights."""
    adapter: str | None = None
    """The folder of a saved LoRA adapter to put on `model`. Its own rank and targets are used."""
    kl_reference: str | None = None
    """The model or adapter that the KL penalty compares with. By default, `model` as it starts."""
    api: ApiConfig | None = None
    """Ask an OpenAI-compatible endpoint. Such a policy is not trained."""
    engine: EngineConfig = EngineConfig()

    @model_validator(mode="before")
    @classmethod
    def _adapter_as_model(cls, keys: Any) -> Any:
        """An adapter's folder stands for its base model, with `adapter` and `lora` set to it."""
        if not isinstance(keys, dict) or keys.get("api"):
            return keys
        if is_adapter(keys.get("model")):
            return keys | adapter_keys(keys["model"])
        if keys.get("adapter") and not keys.get("lora"):
            return keys | {"lora": adapter_keys(str(keys["adapter"]))["lora"]}
        return keys


class PolicyConfig(ModelKeys):
    model: str = ""
    """A hub name or a folder. By default the top-level model, with its template and context."""
    roles: tuple[str, ...] = ()
    """The roles that it plays. By default the role of its own name."""
    frozen: bool = False
    """Never train it."""
    lr: float | None = Field(None, ge=0)
    """Its own learning rate. By default `optim.lr`."""

    @property
    def trained(self) -> bool:
        return not self.frozen and self.api is None

    @property
    def reference_source(self) -> str:
        return self.kl_reference or self.adapter or self.model

    def reference(self) -> "PolicyConfig":
        """The frozen policy that its KL penalty compares with."""
        loaded = ModelKeys(model=self.reference_source)
        return self.model_copy(
            update={key: getattr(loaded, key) for key in ("model", "adapter", "lora")}
            | {"frozen": True}
        )


class Base(dict[str, PolicyConfig]):
    """The policies that share one model's weights, by name. It has one engine and one back end."""

    @property
    def name(self) -> str:
        """The name of its first policy."""
        return next(iter(self))

    @property
    def first(self) -> PolicyConfig:
        """What it says of the model's files holds for the others too."""
        return self[self.name]

    @property
    def model(self) -> str:
        return self.first.model

    @property
    def engine(self) -> EngineConfig:
        return self.first.engine

    @property
    def trained(self) -> list[str]:
        return [name for name, policy in self.items() if policy.trained]

    @property
    def trains_all_weights(self) -> bool:
        return any(not self[name].lora for name in self.trained)

    @property
    def context_length(self) -> int | None:
        """The longest of its policies' contexts, or None if one takes the model's own limit."""
        lengths = [policy.context_length or 0 for policy in self.values()]
        return max(lengths) if all(lengths) else None

    def frozen(self) -> "Base":
        """The same policies as they start. A new adapter changes nothing, so it is left out."""
        return Base(
            (name, p.model_copy(update={"frozen": True, "lora": p.lora if p.adapter else None}))
            for name, p in self.items()
        )
