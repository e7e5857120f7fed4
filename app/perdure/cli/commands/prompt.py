"""The `prompt` command and its subcommands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.terminal_input import has_terminal, read_line
from perdure.cli.views.prompts import write_diff, write_optimisation, write_prompts
from perdure_flow.errors import UsageError
from perdure_flow.truncation import truncate_for_message
lazy from perdure.client.facade import AsyncClient
lazy from perdure.prompts.records import PromptVersion

command = Typer(help="Manage prompt versions and templates, and optimise prompts.", no_args_is_help=True)

PromptName = Annotated[
    str, Argument(metavar="PROMPT", help="A node, such as `draft` or `each.draft`; or `draft.system`.")
]
TemplateName = Annotated[str, Argument(metavar="TEMPLATE", help="The template's name.")]
Description = Annotated[str, Option("--description", "-m", metavar="TEXT", help="A description to save with it.")]
_MAX_DESCRIPTION_LENGTH = 500


@command.command(name="list")
def list_prompts(flow: options.FlowFile, as_json: options.Json = False) -> None:
    """List a flow's prompts with their current versions."""
    prompts = run_with_client(lambda client: client.prompts(flow))
    write_prompts([prompt for prompt in prompts if prompt.text or prompt.versions], as_json=as_json)


@command.command(name="save")
def save_version(flow: options.FlowFile, name: PromptName, description: Description = "") -> None:
    """Save a prompt's current text as a version."""
    version = run_with_client(lambda client: client.save_prompt(flow, name, description))
    output.write_text(f"{name} is version {version.number}")


@command.command(name="versions")
def list_versions(flow: options.FlowFile, name: PromptName, as_json: options.Json = False) -> None:
    """List a prompt's versions."""
    versions = run_with_client(lambda client: client.prompt_versions(flow, name))
    if as_json:
        output.write_json(versions)
    else:
        rows = [
            (version.number, output.format_timestamp(version.created), version.actor, version.description)
            for version in versions
        ]
        output.write_table(("VERSION", "SAVED", "BY", "DESCRIPTION"), rows)


@command.command(name="show")
def show_prompt(
    flow: options.FlowFile,
    name: PromptName,
    version: Annotated[int | None, Argument(help="A version number. The default is the current text.")] = None,
) -> None:
    """Print a prompt, or a version of it."""
    output.write_text(run_with_client(lambda client: client.prompt_text(flow, name, version)))


@command.command(name="diff")
def compare_versions(
    flow: options.FlowFile,
    name: PromptName,
    old: Annotated[int | None, Argument(help="A version number. The default is the latest version.")] = None,
    new: Annotated[int | None, Argument(help="A version number. The default is the current text.")] = None,
) -> None:
    """Compare two versions of a prompt."""
    diff = run_with_client(lambda client: client.compare_prompts(flow, name, old, new))
    if diff:
        write_diff(diff)
    else:
        output.print_message("The two versions are the same.")


@command.command(name="restore")
def restore_version(
    flow: options.FlowFile, name: PromptName, version: Annotated[int, Argument(help="The version number.")]
) -> None:
    """Write a version back to the flow's file. The replaced text is saved as a version."""
    run_with_client(lambda client: client.restore_prompt(flow, name, version))
    output.write_text(f"{name} is version {version}")


@command.command(name="used")
def list_prompts_used(id: options.RunId, as_json: options.Json = False) -> None:
    """List the prompts that a run started with, and their versions."""
    write_prompts(run_with_client(lambda client: client.prompts_used(id)), as_json=as_json)


@command.command(name="optimise")
def optimise_prompt(
    flow: options.FlowFile,
    name: PromptName,
    goal: Annotated[str, Option(metavar="TEXT", help="What the rewrite should achieve.")] = "",
    examples: Annotated[
        Path | None, Option(metavar="TABLE", help="Rows of the values that the node reads, with an `expected` column.")
    ] = None,
    candidates: Annotated[int, Option(metavar="N", help="The number of rewrites to evaluate on the examples.")] = 3,
    model: Annotated[
        str | None, Option(metavar="PROVIDER/MODEL", help="The model that rewrites. The default is the node's model.")
    ] = None,
    skip_confirmation: Annotated[bool, Option("--yes", "-y", help="Accept without confirmation.")] = False,
    as_json: options.Json = False,
) -> None:
    """Have a model rewrite a prompt. The diff and the cost are shown before anything changes."""

    async def optimise_and_apply(client: AsyncClient) -> None:
        output.print_message(f"Optimising {name}…", "dim")
        result = await client.optimise_prompt(
            flow, name, goal=goal, model=model, examples=examples, candidates=candidates
        )
        write_optimisation(result, as_json=as_json)
        if result.text is None:
            return
        # Save first, so that a rewrite that was paid for survives a rejection or a concurrent change to the file.
        await client.save_prompt(flow, name, text=result.original)
        description = f"Optimised: {result.notes}"[:_MAX_DESCRIPTION_LENGTH]
        version = await client.save_prompt(flow, name, description, text=result.text)
        if skip_confirmation or await _confirm_rewrite():
            await client.set_prompt(flow, name, result.text, replacing=result.original)
            output.print_message(f"{name} is now version {version.number}.")
        else:
            restore_command = f"perdure prompt restore {flow} {name} {version.number}"
            output.print_message(f"Nothing changed. To accept it: {restore_command}")

    run_with_client(optimise_and_apply)


@command.command(name="templates")
def show_templates(
    template: Annotated[str | None, Argument(help="Print this template.")] = None, as_json: options.Json = False
) -> None:
    """List the templates, or print one."""
    if template is not None:
        record = run_with_client(lambda client: client.prompt_template(template))
        output.write_text(output.format_json(record) if as_json else record.text)
        return
    records = run_with_client(lambda client: client.prompt_templates())
    if as_json:
        output.write_json(records)
    else:
        rows = [(record.name, ", ".join(record.blanks), record.description) for record in records]
        output.write_table(("TEMPLATE", "BLANKS", "DESCRIPTION"), rows)


@command.command(name="use")
def apply_template(
    flow: options.FlowFile,
    name: PromptName,
    template: TemplateName,
    pairs: Annotated[list[str] | None, Option("--set", "-s", metavar="BLANK=TEXT", help="Fill in a blank.")] = None,
) -> None:
    """Replace a prompt with a template. The replaced text is saved as a version."""
    values = _parse_blank_values(pairs or [])

    async def fill_and_set(client: AsyncClient) -> PromptVersion:
        text = await client.fill_prompt_template(template, values)
        return await client.set_prompt(flow, name, text, f"From the template {template}")

    version = run_with_client(fill_and_set)
    output.write_text(f"{name} is version {version.number}")


@command.command(name="save-template")
def save_template(
    flow: options.FlowFile, name: PromptName, template: TemplateName, description: Description = ""
) -> None:
    """Save a prompt as a template for other flows."""

    async def copy_to_template(client: AsyncClient) -> None:
        text = await client.prompt_text(flow, name)
        await client.save_prompt_template(template, text, description)

    run_with_client(copy_to_template)
    output.write_text(f"Saved the template {template}")


@command.command(name="delete-template")
def delete_template(template: TemplateName) -> None:
    """Delete a saved template."""
    run_with_client(lambda client: client.delete_prompt_template(template))


def _parse_blank_values(pairs: list[str]) -> dict[str, str]:
    values = {}
    for pair in pairs:
        blank, separator, text = pair.partition("=")
        if not separator:
            raise UsageError(f"--set takes BLANK=TEXT, not {truncate_for_message(pair)!r}")
        values[blank] = text
    return values


async def _confirm_rewrite() -> bool:
    if not has_terminal():
        return False
    try:
        line = await read_line("Use it? [y/N] ")
    except EOFError:
        return False
    return line.strip().lower() in ("y", "yes")
