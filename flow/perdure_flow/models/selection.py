"""Resolution of a node's `model` to the ordered list of models that it tries."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from perdure_flow.errors import StepError, format_key_path
from perdure_flow.models.config import ModelConfig
from perdure_flow.templates.template import is_template

MAX_CANDIDATES = 16
# These describe a model and not the request, so a fallback or an override does not inherit them.
_MODEL_SPECIFIC_FIELDS = ("profile", "extra_body", "limits", "price")


class UnrenderedModelError(Exception):
    """The model is a template, so it is known only at run time."""


def _raise_unrendered(source: str) -> Any:
    raise UnrenderedModelError


@dataclass
class ModelSelector:
    named_models: Mapping[str, ModelConfig | str]
    override: str | None
    """The model that replaces the model of every config. It also removes the fallbacks."""
    default: str | None = None
    """The model of a config that has none."""
    render: Callable[[str], Any] = _raise_unrendered

    def list_candidates(self, model: ModelConfig | str | None) -> list[ModelConfig]:
        """Return the config of `model` and then its fallbacks, with names resolved and templates rendered.

        No returned config has a `fallback`. Raises StepError if a config is invalid, and UnrenderedModelError if a
        template is needed and the selector has no `render`.
        """
        try:
            if self.override:
                return [self._apply_override(model, self.override)]
            candidates = self._expand_fallbacks(self._flatten_config(model))
            return [ModelConfig.model_validate(fields) for fields in candidates]
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
            message = f"the model's config is not valid: {format_key_path(error['loc'])}: {error['msg']}"
            raise StepError("invalid_input", message) from None

    def _apply_override(self, model: ModelConfig | str | None, override: str) -> ModelConfig:
        fields = self._flatten_config(model, can_render=self.render is not _raise_unrendered)
        override_fields = self._flatten_config(_RenderedText(override))
        return ModelConfig.model_validate({**_select_inherited_fields(fields), **override_fields, "fallback": []})

    def _expand_fallbacks(self, primary_fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield `primary_fields` and the fields of its fallbacks, depth first and without duplicates."""
        pending = [primary_fields]
        seen: list[dict[str, Any]] = []
        while pending and len(seen) < MAX_CANDIDATES:
            fields = pending.pop(0)
            fallbacks = fields.pop("fallback", [])
            if fields in seen:
                continue
            seen.append(fields)
            yield fields
            pending[:0] = [self._flatten_fallback(fallback, fields) for fallback in fallbacks]

    def _flatten_fallback(self, fallback: Any, parent_fields: dict[str, Any]) -> dict[str, Any]:
        fields = self._flatten_config(fallback)
        # A bare `provider/model` cannot have parameters, so it inherits those of the model that it replaces.
        if isinstance(fallback, str) and fallback not in self.named_models:
            return _select_inherited_fields(parent_fields) | fields
        return fields

    def _flatten_config(
        self, config: Any, visited_names: tuple[str, ...] = (), *, can_render: bool = True
    ) -> dict[str, Any]:
        """Return the fields of `config`, merged over those of the template or named config that is its model."""
        if isinstance(config, ModelConfig):
            fields = config.model_dump(exclude_defaults=True)
        else:
            fields = dict(config) if isinstance(config, dict) else {"model": config}
        model = fields.pop("model", None) or (self.default and _RenderedText(self.default))
        if type(model) is str and is_template(model):
            rendered = _mark_rendered(self.render(model)) if can_render else None
            return self._flatten_config(rendered, visited_names) | fields
        if isinstance(model, str) and model in self.named_models and model not in visited_names:
            named_config = self.named_models[model]
            return self._flatten_config(named_config, (*visited_names, model), can_render=can_render) | fields
        return {**fields, "model": str(model) if isinstance(model, str) else model}


class _RenderedText(str):
    """An interpolated value, which must not be rendered again."""

    def __str__(self) -> str:
        return self[:]


def _select_inherited_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in _MODEL_SPECIFIC_FIELDS}


def _mark_rendered(value: Any) -> Any:
    """Return a rendered model name or config, with every model name in it as `_RenderedText`."""
    if not isinstance(value, dict):
        return _RenderedText(value) if isinstance(value, str) else value
    fallbacks = ModelConfig.model_validate(value).model_dump(exclude_defaults=True).get("fallback", [])
    return {**value, "model": _mark_rendered(value.get("model")), "fallback": list(map(_mark_rendered, fallbacks))}


def iter_model_names(model: ModelConfig | str | None, named_models: Mapping[str, ModelConfig | str]) -> Iterator[str]:
    """Yield every model name and template that `model` reaches through its fallbacks and `named_models`."""
    pending = [model]
    visited_names = set()
    while pending:
        item = pending.pop()
        if item is None:
            continue
        if isinstance(item, ModelConfig):
            pending += [*reversed(item.fallback), item.model]
        elif item in named_models and item not in visited_names:
            visited_names.add(item)
            pending.append(named_models[item])
        elif item not in visited_names or "/" in item:
            yield item
