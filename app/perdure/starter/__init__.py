"""The starter project that `perdure init` creates."""

import json
import re
from pathlib import Path

from perdure.testing.cases import build_cases_schema
from perdure_flow.errors import Conflict, UsageError
from perdure_flow.schemas.editor_schema import build_flow_schema

_TEMPLATE_DIRECTORY = Path(__file__).with_name("project")
_TEMPLATE_FILES = ("flow.yaml", "flow.cases.yaml", "prompts/reply.md", "messages.csv")
_MAX_FLOW_NAME_LENGTH = 100


def write_project(directory: Path) -> list[Path]:
    """Write the project's files to `directory` and return their paths. An existing file is never overwritten.

    Raises Conflict if one of the template files exists, and UsageError if a file cannot be written.
    """
    for name in _TEMPLATE_FILES:
        path = directory / name
        if path.exists() or path.is_symlink():
            raise Conflict(f"{path} exists already; choose another directory")
    contents = _render_template_files(directory)
    contents |= {name: text for name, text in _build_optional_files().items() if not (directory / name).exists()}
    contents_by_path = {directory / name: text for name, text in contents.items()}
    try:
        for path in contents_by_path:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in contents_by_path.items():
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    return list(contents_by_path)


def _render_template_files(directory: Path) -> dict[str, str]:
    contents = {name: (_TEMPLATE_DIRECTORY / name).read_text(encoding="utf-8") for name in _TEMPLATE_FILES}
    # Runs and prompt versions are listed by flow name, so each project's flow is named after its directory.
    flow_name = re.sub(r"[^\w .-]+", "-", directory.resolve().name).strip(" .-")[:_MAX_FLOW_NAME_LENGTH] or "starter"
    name_line = f"name: {json.dumps(flow_name, ensure_ascii=False)}"
    contents["flow.yaml"] = contents["flow.yaml"].replace("name: starter", name_line)
    return contents


def _build_optional_files() -> dict[str, str]:
    return {
        ".perdure/flow.schema.json": json.dumps(build_flow_schema(), indent=2) + "\n",
        ".perdure/cases.schema.json": json.dumps(build_cases_schema(), indent=2) + "\n",
        ".gitignore": ".env\nperdure-files/\n",
    }
