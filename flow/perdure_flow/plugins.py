"""Discovery and loading of the entry points of installed plugins."""

from functools import cache
from typing import Any
lazy from importlib.metadata import EntryPoint, entry_points

from perdure_flow.errors import SetupError


@cache
def get_entry_points(group: str) -> dict[str, EntryPoint]:
    """Return the installed entry points of `group` by name. The scan is slow, so look up built-in names first."""
    return {entry_point.name: entry_point for entry_point in entry_points(group=group)}


def load_plugin(entry_point: EntryPoint) -> Any:
    """Import and return the object of `entry_point`. Raises SetupError if the import fails."""
    try:
        return entry_point.load()
    except Exception as error:
        message = f"the plugin '{entry_point.name}' ({entry_point.value}) cannot be loaded: {error!r}"
        raise SetupError(message) from None
