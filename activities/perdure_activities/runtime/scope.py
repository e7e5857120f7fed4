"""The names that a step's templates can read."""

from collections.abc import Container, Iterator, Mapping
from itertools import takewhile
from typing import Any

from perdure_flow.contracts.payloads import PackedValues, has_named_fields
from perdure_flow.templates.jinja_environment import NodeOutputs
from perdure_flow.templates.template import Segment, is_template, map_strings, parse_template, wrap_expression
from perdure_store.repositories.blobs import BlobRepository


class TemplateScope(Mapping[str, Any]):
    """The values in `names`, and a node's `vars` in `variables`.

    A variable is rendered when it is first read, so one that `when` makes unnecessary cannot fail.
    """

    def __init__(
        self, names: Mapping[str, Any], optional_keys: Container[str], variables: Mapping[str, Any] = {}
    ) -> None:
        self._names = names
        self._optional_keys = optional_keys
        self._variables = variables
        self._rendered_variables: dict[str, Any] = {}

    @classmethod
    async def load(
        cls, blobs: BlobRepository, packed_values: PackedValues, optional_keys: Container[str], **extra_names: Any
    ) -> TemplateScope:
        """Return a scope with the unpacked `packed_values`, and `extra_names`."""
        names = dict(zip(packed_values, await blobs.unpack_all(packed_values.values()), strict=True))
        for name, packed_value in packed_values.items():
            if packed_value is not None and has_named_fields(packed_value):
                names[name] = NodeOutputs(names[name])
        return cls({**names, **extra_names}, optional_keys)

    def with_names(self, variables: Mapping[str, Any] = {}, /, **names: Any) -> TemplateScope:
        """Return a copy with `names` added. `variables`, unless it is empty, replaces the scope's variables."""
        return TemplateScope({**self._names, **names}, self._optional_keys, variables or self._variables)

    def __getitem__(self, name: str) -> Any:
        if name == "vars" and self._variables:
            return {variable_name: self[variable_name] for variable_name in self._variables}
        if name not in self._variables:
            return self._names[name]
        if name not in self._rendered_variables:
            self._rendered_variables[name] = self._render_variable(name)
        return self._rendered_variables[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._names, **self._variables})

    def __len__(self) -> int:
        return len({**self._names, **self._variables})

    def render(self, value: Any) -> Any:
        """Return `value` with each template in it rendered. A single expression keeps the type of its value."""
        return map_strings(value, self._render_string)

    def render_text(self, source: str) -> str:
        return parse_template(source).render_text(self) if is_template(source) else source

    def render_segments(self, source: str, *, for_escaping: bool = False) -> list[Segment]:
        """Render `source` as segments that distinguish interpolated values from literal text."""
        if not is_template(source):
            return [(source, False)]
        return parse_template(source).render_segments(self, for_escaping=for_escaping)

    def evaluate_condition(self, condition: str | bool) -> bool:
        return bool(parse_template(wrap_expression(condition)).render_value(self))

    def _render_string(self, source: str) -> Any:
        return parse_template(source).render_value(self, self._optional_keys) if is_template(source) else source

    def _render_variable(self, name: str) -> Any:
        """Render the variable `name` in a scope that has only the variables declared before it."""
        earlier_variables = dict(takewhile(lambda item: item[0] != name, self._variables.items()))
        scope = TemplateScope(self._names, self._optional_keys, earlier_variables)
        scope._rendered_variables = self._rendered_variables
        return scope.render(self._variables[name])
