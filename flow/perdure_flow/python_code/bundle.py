"""`CodeBundle`: what a snapshot records about the Python code that the flows of one directory call."""

import hashlib
import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from perdure_flow.python_code.source_files import SourceFile


@dataclass(frozen=True, eq=False)
class CodeBundle:
    """The sources that a run is pinned to, and fingerprints of the code that cannot be pinned."""

    directory: str
    sources: dict[str, SourceFile] = field(default_factory=dict)
    """By path relative to `directory`."""
    module_fingerprints: dict[str, str | None] = field(default_factory=dict)
    """By name, for each other module that the flows or the sources name. None means that it did not exist."""
    function_fingerprints: dict[str, str] = field(default_factory=dict)
    """By `module:function`, for the functions of `__main__` and of modules that have no file."""
    accepted_at: float | None = None
    """The time at which a run in progress moved to this code. Files that changed earlier count as unchanged."""
    script_fingerprints: dict[str, dict[str, str]] = field(default_factory=dict)
    """By each result of `list_scripts` that existed, the digests of its file and of its imports, by relative path."""

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> CodeBundle:
        sources = {path: SourceFile(b64decode(content)) for path, content in data["sources"].items()}
        return cls(
            data["directory"], sources, data["modules"], data["functions"], data["accepted_at"], data.get("scripts", {})
        )

    def to_dict(self) -> dict[str, Any]:
        return self._build_dict({path: b64encode(source.content).decode() for path, source in self.sources.items()})

    @cached_property
    def digest(self) -> str:
        data = self._build_dict({path: source.digest for path, source in self.sources.items()})
        return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodeBundle) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def _build_dict(self, sources: dict[str, str]) -> dict[str, Any]:
        """Return the stored form. It determines a snapshot's digest, so it cannot change."""
        return {
            "directory": self.directory,
            "sources": sources,
            "modules": self.module_fingerprints,
            "functions": self.function_fingerprints,
            "accepted_at": self.accepted_at,
            **({"scripts": self.script_fingerprints} if self.script_fingerprints else {}),
        }
