"""Runs the manual's examples as a reader would: page by page, in an empty directory."""

import json
import re
import shlex
import shutil
import sys
from itertools import pairwise, takewhile
from pathlib import Path

import pytest
import typer

import perdure
from perdure.cli import create_app
from support import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
CODE_BLOCK = re.compile(r"^```(\w*) ?(\S*)\n(.*?)^```$", re.M | re.S)
NON_INTERACTIVE_COMMANDS = {
    "init",
    "check",
    "run",
    "batch",
    "test",
    "graph",
    "show",
    "runs",
    "rerun",
    "schema",
    "prompt",
    "resume",
    "approve",
}


def build_instance(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: build_instance(property_schema) for name, property_schema in schema.get("properties", {}).items()}
    return {"boolean": True, "number": 1, "integer": 1, "array": []}.get(schema.get("type"), "text")


def respond_to_schema(request):
    schema = request.body.get("response_format", {}).get("json_schema", {}).get("schema")
    return json.dumps(build_instance(schema)) if schema else "An answer."


def find_perdure_commands(script):
    """Yield each command's arguments, and its exit code, which is 0 unless a comment states another."""
    for line in script.replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^|uv run )perdure (.*)", line):
            tokens = shlex.split(match[1], comments=True)
            arguments = list(takewhile(lambda token: token not in ("<", ">", "|", "&"), tokens))
            comment = re.search(r"# exit code (\d)$", line)
            yield arguments, int(comment[1]) if comment else 0


def validate_arguments(arguments):
    """Fail if a command or option does not exist."""
    command = typer.main.get_command(create_app())
    while arguments and arguments[0] in getattr(command, "commands", {}):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert not (arguments and hasattr(command, "commands") and not arguments[0].startswith("-")), arguments
    option_names = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
    assert {argument.partition("=")[0] for argument in arguments if re.match(r"--?[a-z]", argument)} <= {
        *option_names,
        "--help",
    }


def can_run(arguments, directory):
    """Return False if the command has a placeholder, needs a real model, or reads a file that the page omits."""
    has_placeholder = any(re.search(r"\b[A-Z][A-Z_]+\b", argument) for argument in arguments)
    input_arguments = [argument for previous, argument in pairwise(arguments) if previous != "-o"]
    files = [argument for argument in input_arguments if re.fullmatch(r"[\w./-]+\.(yaml|csv|jsonl|xlsx)", argument)]
    needs_real_model = (
        "--model" in arguments or "--queue" in arguments or arguments[:2] == ["run", "examples/triage.yaml"]
    )
    return (
        arguments[0] in NON_INTERACTIVE_COMMANDS
        and not (has_placeholder or needs_real_model)
        and all((directory / name).exists() for name in files)
    )


@pytest.fixture(scope="module")
def run_example_command():
    """Return a function like `run_cli` that starts each command cold once, because a fork hides import errors."""
    started_names = set()

    def run_command(name, *arguments, **options):
        """The `name` `-c` runs a Python script."""
        if name in started_names:
            program = commands.FORKED_PYTHON if name == "-c" else None
        else:
            program = [sys.executable] if name == "-c" else commands.PERDURE_COMMAND
        started_names.add(name)
        return commands.run_cli(name, *arguments, program=program, **options)

    return run_command


@parametrize_pages
def test_examples_run(page, tmp_path, model, run_example_command):
    model.respond = respond_to_schema
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    options = {"cwd": tmp_path, "env": {"OPENAI_BASE_URL": model.provider()["base_url"], "OPENAI_API_KEY": "scripted"}}
    for language, name, text in CODE_BLOCK.findall(page.read_text()):
        is_flow = language == "yaml" and re.search(r"^nodes:", text, re.M) and re.search(r"^name: (.*)", text, re.M)
        if name or is_flow:
            file = tmp_path / (name or f"{is_flow[1]}.yaml")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
            assert not is_flow or perdure.check(file) == []
        elif language == "python":
            compile(text, page.name, "exec")
            if re.search(r"^import perdure$", text, re.M):
                result = run_example_command("-c", text, **options)
                assert result.status == 0, result.stderr
        elif language == "sh":
            can_continue = True  # A command may depend on the previous one.
            for arguments, exit_code in find_perdure_commands(text):
                validate_arguments(arguments)
                can_continue = can_continue and can_run(arguments, tmp_path)
                if can_continue:
                    result = run_example_command(*arguments, **options)
                    assert result.status == exit_code, (arguments, result.stderr)


@parametrize_pages
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", CODE_BLOCK.sub("", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], target


def test_readme_lists_all_pages():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
