"""The stored format of a program: the JSON of a flow, its subflows and their Python code.

Parsing a snapshot validates nothing and loads no node type, so it is fast and works without the flow's plugins.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from perdure_flow.contracts.plan import ErrorPolicy

ROOT_MODULE_KEY = ""
_UNVERSIONED = 2
"""The version of a snapshot that has no `version` key."""


@dataclass(frozen=True)
class SnapshotModule:
    """One flow file in a snapshot."""

    definition: dict[str, Any]
    """The flow as JSON data, without the fields that have their default value."""
    directory: str
    file_name: str | None
    """None for a flow that was built in Python."""

    @property
    def flow_name(self) -> str:
        return str(self.definition["name"])

    @property
    def node_types(self) -> dict[str, str]:
        """The type of each top-level node, by node name."""
        return {name: node["type"] for name, node in self.definition["nodes"].items()}

    @property
    def output_names(self) -> list[str]:
        return list(self.definition.get("outputs", ()))


@dataclass(frozen=True)
class Snapshot:
    modules: dict[str, SnapshotModule]
    """By path relative to the root flow's directory. The root flow has `ROOT_MODULE_KEY`."""
    model: str | None
    """The model that overrides the model of every config."""
    on_error: ErrorPolicy | None
    """The policy that overrides the root flow's `on_error`."""
    version: int
    """Selects the rules under which the program's runs execute, so that an upgrade does not change them."""
    code: list[dict[str, Any]] = field(default_factory=list)
    """The stored form of each `CodeBundle`."""

    @property
    def root(self) -> SnapshotModule:
        return self.modules[ROOT_MODULE_KEY]

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys and their order determine the snapshot's digest, so they cannot change."""
        units = {
            key: {"flow": module.definition, "folder": module.directory, "file": module.file_name}
            for key, module in self.modules.items()
        }
        data: dict[str, Any] = {"units": units, "model": self.model}
        if self.version != _UNVERSIONED:
            data |= {"on_error": self.on_error, "version": self.version}
        if self.code:
            data["code"] = self.code
        return data


def parse_snapshot(content: bytes) -> Snapshot:
    """Parse a stored snapshot. Raises ValueError if `content` is not JSON."""
    data = from_json(content)
    modules = {key: SnapshotModule(unit["flow"], unit["folder"], unit["file"]) for key, unit in data["units"].items()}
    return Snapshot(
        modules, data["model"], data.get("on_error"), data.get("version", _UNVERSIONED), data.get("code", [])
    )
