"""Prints prompt lists, diffs and optimisation results."""

import sys

lazy from rich.console import Console

from perdure.cli import output
lazy from perdure.prompts.records import Optimisation, PromptRecord

_DIFF_LINE_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def write_prompts(prompts: list[PromptRecord], *, as_json: bool) -> None:
    if as_json:
        output.write_json(prompts)
    else:
        rows = [(prompt.name, prompt.version or "unsaved", prompt.versions, prompt.text) for prompt in prompts]
        output.write_table(("PROMPT", "VERSION", "SAVED", "TEXT"), rows)


def write_diff(diff: str) -> None:
    if not sys.stdout.isatty():
        output.write_text(diff)
        return
    console = Console(highlight=False, markup=False, emoji=False)
    for line in output.escape_controls(diff).split("\n"):
        console.print(line, style=_DIFF_LINE_STYLES.get(line[:1]), soft_wrap=True)


def write_optimisation(result: Optimisation, *, as_json: bool) -> None:
    if as_json:
        output.write_json(result)
        return
    if result.text is not None:
        write_diff(result.difference)
        output.print_message(f"\n{result.notes}")
    for index, trial in enumerate(result.trials):
        label = f"candidate {index}" if index else "current"
        marker = "  (proposed)" if trial.text == result.text else ""
        output.print_message(f"{label:<12} {trial.correct} of {trial.rows} held-out examples correct{marker}")
    if result.text is None and result.trials:
        output.print_message("No candidate scored higher than the current prompt.")
    elif result.text is None:
        output.print_message("The model found nothing to change.")
    price_note = ", at an unknown price" if result.usage.cost is None else ""
    output.print_message(f"This used {output.format_usage(result.usage) or 'no tokens'}{price_note}.")
