"""Adapts a config's sampling and reasoning settings to a model.

Each setting is sent unchanged, mapped to its nearest equivalent, or rejected with an error that names it.
"""

from collections.abc import Collection
from dataclasses import dataclass

from perdure_activities.models.types import ModelError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.profiles import EFFORTS, ModelProfile

# Omitting one of these parameters is equivalent to sending this value.
_NEUTRAL_VALUES = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
THINKING_TOKENS = dict(zip(EFFORTS, (0, 1024, 2048, 8192, 16_384, 24_576, 24_576), strict=True))
"""The token budget for each reasoning effort, for models that take a budget."""


@dataclass(frozen=True)
class GenerationSettings:
    sampling: dict[str, float]
    effort: str | None
    is_reasoning: bool


def resolve_settings(config: ModelConfig, profile: ModelProfile, unsupported: Collection[str]) -> GenerationSettings:
    """Return the settings to send for `config`, or raise a `bad_request` ModelError.

    `unsupported` names the settings and modalities that the protocol has no field for.
    """
    effort = _resolve_effort(config, profile)
    is_reasoning = profile.reasons_by_default if effort is None else effort != "none"
    sampling = _resolve_sampling(config, profile, unsupported, is_reasoning)
    for modality in config.modalities or ():
        if modality in unsupported:
            reason = f"cannot generate {modality} over this protocol; remove it from modalities"
            raise build_setting_error(config, reason)
    if config.voice and "audio" not in (config.modalities or ()):
        raise build_setting_error(config, "accepts a voice only if modalities includes audio")
    return GenerationSettings(sampling, effort, is_reasoning)


def build_setting_error(config: ModelConfig, reason: str) -> ModelError:
    return ModelError("bad_request", f"{config.model} {reason}")


def _resolve_sampling(
    config: ModelConfig, profile: ModelProfile, unsupported: Collection[str], is_reasoning: bool
) -> dict[str, float]:
    sampling = {}
    for name, neutral_value in _NEUTRAL_VALUES.items():
        value = getattr(config, name)
        if value is None:
            continue
        is_never_supported = name in unsupported or name in profile.unsupported_parameters
        conflicts_with_reasoning = is_reasoning and name in profile.unsupported_while_reasoning
        if not (is_never_supported or conflicts_with_reasoning):
            sampling[name] = value
        elif value == neutral_value:
            continue
        elif is_never_supported or "none" not in profile.efforts:
            raise build_setting_error(config, f"does not support {name}; remove it")
        else:
            reason = f"does not support {name} while reasoning; set reasoning_effort: none, or remove it"
            raise build_setting_error(config, reason)
    if "temperature" in sampling:
        min_temperature, max_temperature = profile.temperature_range
        if sampling["temperature"] > max_temperature:
            raise build_setting_error(config, f"supports a temperature of at most {max_temperature}")
        sampling["temperature"] = max(min_temperature, sampling["temperature"])
        if not profile.temperature_with_top_p and sampling.pop("top_p", 1) != 1:
            raise build_setting_error(config, "supports temperature or top_p, but not both")
    return sampling


def _resolve_effort(config: ModelConfig, profile: ModelProfile) -> str | None:
    """Return the lowest supported effort at or above the requested one, or else the highest supported effort."""
    requested_effort = config.reasoning_effort
    if requested_effort is None:
        return None
    if not profile.efforts:
        if requested_effort == "none" and not profile.echoes_tags:
            return None
        raise build_setting_error(config, "does not support reasoning_effort; remove it")
    candidates = EFFORTS[EFFORTS.index(requested_effort) :]
    return next((effort for effort in candidates if effort in profile.efforts), profile.efforts[-1])
