"""Prompt templates: texts with `[[placeholders]]`, from which a new prompt is created."""

import re
from collections.abc import Mapping
from pathlib import Path

from perdure.prompts.records import PromptTemplate
from perdure_flow.errors import UsageError, format_suggestion
from perdure_flow.loader.document import read_document
from perdure_flow.truncation import truncate_for_message

_PLACEHOLDER = re.compile(r"\[\[([A-Za-z_]\w{0,63})\]\]")
_TEMPLATE_NAME = re.compile(r"\w[\w-]{0,63}")


def create_template(name: str, text: str, description: str, *, builtin: bool = False) -> PromptTemplate:
    placeholders = list(dict.fromkeys(_PLACEHOLDER.findall(text)))
    return PromptTemplate(name=name, text=text, description=description, blanks=placeholders, builtin=builtin)


def load_builtin_templates() -> list[PromptTemplate]:
    document = read_document(Path(__file__).with_name("templates.yaml"))
    return [create_template(name, **fields, builtin=True) for name, fields in document.data.items()]


def validate_template_name(name: str) -> None:
    if not _TEMPLATE_NAME.fullmatch(name):
        raise UsageError(
            f"invalid template name {truncate_for_message(name)!r}: a name has up to 64 letters, digits, underscores"
            " and hyphens"
        )


def fill_template(template: PromptTemplate, values: Mapping[str, str]) -> str:
    """Replace each placeholder with its value. Raise UsageError if a value is missing or has no placeholder."""
    for name in values:
        if name not in template.blanks:
            suggestion = format_suggestion(name, template.blanks)
            raise UsageError(
                f"the template {template.name} has no placeholder {truncate_for_message(name)!r}{suggestion}"
            )
    missing_names = [name for name in template.blanks if name not in values]
    if missing_names:
        raise UsageError(f"the template {template.name} needs a value for {', '.join(missing_names)}")
    return _PLACEHOLDER.sub(lambda match: values[match[1]], template.text)
