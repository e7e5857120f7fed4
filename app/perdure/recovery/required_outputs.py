"""Finding the templates that are certain to fail with the outputs of a skipped step.

A part of a template that reads only the skipped step is rendered with its outputs, so the rules for null are those of
the run. A template whose result depends on other values is assumed to succeed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from perdure.recovery.flow_templates import (
    ScopedTemplate,
    is_certain_to_run,
    iter_references,
    iter_templates,
    list_needed_sites,
    list_read_names,
)
from perdure_activities.runtime.scope import TemplateScope
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.definition.inputs import expand_file_types
from perdure_flow.definition.node import OnError
from perdure_flow.errors import StepError
from perdure_flow.nodes import Map, Subflow
from perdure_flow.schemas.validation import format_validation_errors, validate_value
from perdure_flow.templates.jinja_environment import NodeOutputs, jinja_environment
from perdure_flow.templates.template import parse_template, wrap_expression

_TEXT_KEYS = {
    "llm": ("system", "prompt"),
    "http": ("url", "headers", "body"),
    "shell": ("command", "env", "stdin", "cwd"),
    "approval": ("message",),
    "fail": ("message",),
    "sleep": ("seconds", "until"),
    "loop": ("max",),
    "map": ("over",),
}
"""By node type, the keys in which a single expression may not be null."""
_CONDITIONAL_TAGS = ("if", "for", "macro", "call")
_PLACEHOLDER = 0
"""Stands for an unknown value. It can be written as text, joined and summed."""


def find_failing_templates(
    flow: CompiledFlow, sites: Sequence[NodeSite], outputs: dict[str, Any], is_item: bool
) -> list[str]:
    """Return a message for each template that would fail if the last of the nested `sites` had `outputs`.

    With `is_item`, they are the outputs of one item of that map. Nulls are followed through the outputs of the
    enclosing maps and subflows.
    """
    templates = list(iter_templates(flow))
    ran_sites = [
        needed for site in sites if site.planned_node.join == "all" for needed in list_needed_sites(flow, site)
    ]
    ran_refs = {site.planned_node.ref for site in (*sites, *ran_sites)}
    messages: list[str] = []
    body_outputs = outputs if is_item else None
    for index, site in reversed(list(enumerate(sites))):
        if body_outputs is None:
            probe = _Probe(flow, site, outputs, ran_refs)
            errors = probe.find_errors(templates)
        else:
            # Only an error that the nulls cause is certain, because the node's other values are not known.
            without_nulls = {name: _PLACEHOLDER if value is None else value for name, value in body_outputs.items()}
            unrelated_errors = _Probe(flow, site, _wrap_outputs(site, without_nulls), ran_refs).find_errors(templates)
            probe = _Probe(flow, site, _wrap_outputs(site, body_outputs), ran_refs)
            errors = probe.find_errors(templates)
            errors = {location: error for location, error in errors.items() if location not in unrelated_errors}
        messages += [
            f"`{location}` would fail unless you give the value that it reads: {error}"
            for location, error in errors.items()
        ]
        owner = sites[index - 1].node if index else None
        if not isinstance(owner, Map | Subflow):
            break
        body_outputs = probe.render_outputs(owner.outputs if isinstance(owner, Map) else site.module.flow.outputs)
    return messages


def _wrap_outputs(site: NodeSite, body_outputs: dict[str, Any]) -> dict[str, Any]:
    """Return the outputs of the map or subflow at `site`, given those of one execution of its body."""
    return {"results": [body_outputs]} if isinstance(site.node, Map) else body_outputs


class _Probe:
    """Renders templates in a scope that has only the `outputs` of the node at `site`."""

    def __init__(self, flow: CompiledFlow, site: NodeSite, outputs: dict[str, Any], ran_refs: set[str]) -> None:
        self._flow = flow
        self._site = site
        self._ran_refs = ran_refs
        self._scope = TemplateScope({site.name: NodeOutputs(outputs)}, flow.program.optional_names)

    def find_errors(self, templates: Sequence[ScopedTemplate]) -> dict[str, str]:
        """Return the error of each of `templates` that is certain to be rendered and to fail, by its location."""
        errors = {}
        for template in templates:
            if self._is_in_scope(template) and self._is_rendered(template):
                try:
                    self._render(template)
                except StepError as error:
                    # The message ends with an excerpt, which may be that of a part of the template.
                    errors[template.location] = error.message.partition(" (in ")[0]
        return errors

    def render_outputs(self, sources: dict[str, Any]) -> dict[str, Any]:
        """Render the `outputs` of the enclosing body, with a placeholder for each that reads another value."""
        outputs: dict[str, Any] = dict.fromkeys(sources, _PLACEHOLDER)
        for name, source in sources.items():
            if self._is_known(source, {}):
                with suppress(StepError):  # `find_errors` reports it.
                    outputs[name] = self._scope.render(source)
        return outputs

    def _is_in_scope(self, template: ScopedTemplate) -> bool:
        name = self._site.name
        is_read = name in list_read_names(template.source, template.variables)
        return is_read and template.find_site(self._flow, name) is self._site

    def _is_known(self, value: Any, variables: Mapping[str, Any]) -> bool:
        """Return whether the templates in `value` read the node's outputs and nothing else that varies."""
        paths = iter_references(value)
        if isinstance(self._site.node, Map) and any(isinstance(key, int) for path in paths for key in path):
            return False  # The template selects an item, which may be another one.
        names = list_read_names(value, variables) - {"vars", *variables}
        return self._site.name in names and names <= {self._site.name, *jinja_environment.globals}

    def _is_rendered(self, template: ScopedTemplate) -> bool:
        """Return whether the run is certain to render `template`, and has no policy that handles its failure."""
        ref = template.scope_site.planned_node.ref
        if UNDO_SUFFIX in ref or template.key_path[0] in ("vars", "on_error"):
            return False
        refs = [ref[:index] for index, character in enumerate(ref) if character == "."]
        if not template.is_body_template:
            refs.append(ref)
        sites = [self._flow.sites[ref] for ref in refs if ref in self._flow.sites and ref not in self._ran_refs]

        def is_condition_true(site: NodeSite) -> bool:
            is_own_condition = site is template.scope_site and template.key_path == ("when",)
            return is_own_condition or self._is_condition_true(site)

        return all(
            not isinstance(site.node.on_error, OnError)
            and is_certain_to_run(self._flow, site, self._ran_refs, is_condition_true)
            for site in sites
        )

    def _is_condition_true(self, site: NodeSite) -> bool:
        if site.node.when is None:
            return True
        template = ScopedTemplate(wrap_expression(site.node.when), ("when",), site, site.node.vars)
        if not (self._is_in_scope(template) and self._is_known(template.source, template.variables)):
            return False
        try:
            return self._scope.with_names(template.variables).evaluate_condition(template.source)
        except StepError:
            return False

    def _render(self, template: ScopedTemplate) -> None:
        """Render the parts of `template` that are known. Raise StepError as its step would."""
        scope = self._scope.with_names(template.variables)
        node = template.scope_site.node
        key = template.key_path[0]
        if not self._is_known(template.source, template.variables):
            if not parse_template(template.source).is_expression:
                for source in _iter_unconditional_expressions(template.source, self._site.name):
                    if self._is_known(source, template.variables):
                        scope.render(f"{source}.")  # The text after it prevents it from being a single expression.
        elif key == ("until" if template.is_body_template else "when"):
            scope.evaluate_condition(template.source)
        elif template.is_body_template:
            scope.render(template.source)
        elif key in ("progress", "approve", *_TEXT_KEYS.get(node.type, ())):
            scope.render_text(template.source)
        else:
            value = scope.render(template.source)
            if isinstance(node, Subflow) and value is None and len(template.key_path) == 2:
                _check_null_input(template.scope_site, node, str(template.key_path[1]))


def _check_null_input(site: NodeSite, node: Subflow, name: str) -> None:
    subflow = site.find_subflow(node.file)
    schema = subflow.flow.inputs[name] if subflow else {}
    if "default" not in schema and (
        errors := format_validation_errors(validate_value(expand_file_types(schema), None))
    ):
        raise StepError("invalid_input", f"invalid input for {node.file}: {errors}")


def _iter_unconditional_expressions(source: str, name: str) -> Iterator[str]:
    """Yield each `{{ ... }}` of the template `source` that is always evaluated, until a statement may assign `name`."""
    depth = 0
    tag_tokens: list[str] = []
    for _, token_type, text in jinja_environment.lex(source):
        if token_type in ("variable_begin", "block_begin"):
            tag_tokens = []
        elif token_type == "variable_end" and not depth:
            yield f"{{{{ {''.join(tag_tokens)} }}}}"
        elif token_type == "block_end":
            tag, *operands = [token for token in tag_tokens if not token.isspace()]
            if tag in ("set", "with") and name in takewhile(lambda token: token != "=", operands):
                return
            if tag.removeprefix("end") in _CONDITIONAL_TAGS:
                depth += -1 if tag.startswith("end") else 1
        else:
            tag_tokens.append(text)
