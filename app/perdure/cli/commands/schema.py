"""The `schema` command."""

from typing import Annotated

from typer import Option

from perdure.cli import output
from perdure_flow.errors import UsageError
lazy from perdure.testing.cases import build_cases_schema
lazy from perdure_flow.schemas.editor_schema import build_flow_schema
lazy from perdure_flow.schemas.markdown_reference import build_markdown_reference


def print_schema(
    cases: Annotated[bool, Option("--cases", help="Print the schema of test case files instead.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print a Markdown reference instead.")] = False,
) -> None:
    """Print the JSON Schema of flow files, for completion in editors."""
    if cases and markdown:
        raise UsageError("--cases and --markdown cannot be used together")
    if markdown:
        output.write_text(build_markdown_reference())
    elif cases:
        output.write_json(build_cases_schema())
    else:
        output.write_json(build_flow_schema())


command = print_schema
