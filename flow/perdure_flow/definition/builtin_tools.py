"""The definitions of the built-in tools. Their descriptions are sent to models."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BuiltinTool:
    name: str
    description: str
    parameters: dict[str, Any]
    approve: bool = False
    idempotent: bool = True


def _build_object_schema(*required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _build_string_schema(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _build_count_schema(description: str) -> dict[str, Any]:
    return {"type": "integer", "minimum": 1, "description": description}


_FILE_PARAMETER = _build_string_schema("The file's path, relative to the workspace.")
_DIRECTORY_PARAMETER = _build_string_schema("A directory, relative to the workspace. Default: the workspace itself.")

BUILTIN_TOOLS = {
    tool.name: tool
    for tool in (
        BuiltinTool(
            "read",
            "Read a text file in the workspace. A long file comes in parts; the end of each says how to go on. "
            "A hidden file or a credential file needs a person's approval.",
            _build_object_schema(
                "path",
                path=_FILE_PARAMETER,
                offset=_build_count_schema("The first line, from 1."),
                limit=_build_count_schema("How many lines."),
            ),
        ),
        BuiltinTool(
            "list",
            "List a directory in the workspace. Directories end in '/'.",
            _build_object_schema(path=_DIRECTORY_PARAMETER),
        ),
        BuiltinTool(
            "glob",
            "Find files in the workspace by name.",
            _build_object_schema(
                "pattern",
                pattern=_build_string_schema("Such as '*.md' or 'src/**/*.py'; ** is any directories."),
                path=_DIRECTORY_PARAMETER,
            ),
        ),
        BuiltinTool(
            "grep",
            "Search the text files in the workspace. Gives path:line:text for each line that matches.",
            _build_object_schema(
                "pattern",
                pattern=_build_string_schema("A regular expression."),
                path=_build_string_schema(
                    "A file or directory, relative to the workspace. Default: the workspace itself."
                ),
                glob=_build_string_schema("Search only files with such a name, as in '*.py'."),
                ignore_case={"type": "boolean"},
            ),
        ),
        BuiltinTool(
            "edit",
            "Replace exact text in a file in the workspace. The text must occur once, unless replace_all is true.",
            _build_object_schema(
                "path",
                "old",
                "new",
                path=_FILE_PARAMETER,
                old=_build_string_schema("The text to replace."),
                new=_build_string_schema("The text to put in its place."),
                replace_all={"type": "boolean"},
            ),
            approve=True,
            idempotent=False,
        ),
        BuiltinTool(
            "write",
            "Create or replace a text file in the workspace, with any directories that it needs.",
            _build_object_schema(
                "path", "content", path=_FILE_PARAMETER, content=_build_string_schema("The whole new content.")
            ),
            approve=True,
        ),
        BuiltinTool(
            "bash",
            "Run a shell command, starting in the workspace. Gives its output, and its exit code if that is not 0.",
            _build_object_schema("command", command=_build_string_schema("The command.")),
            approve=True,
            idempotent=False,
        ),
    )
}
