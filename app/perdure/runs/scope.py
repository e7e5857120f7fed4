"""`RunScope`: restricts a client to some of the runs in its store."""

from typing import Protocol

from perdure_store.repositories.actions import ActionVisibility
from perdure_store.repositories.served_directories import SnapshotFilter


class RunScope(Protocol):
    """Selects runs by the snapshot of their flow. The client treats every other run as if it did not exist."""

    async def contains(self, snapshot_digest: str, /) -> bool:
        """Return whether the runs of this snapshot are visible."""

    async def build_snapshot_filter(self) -> SnapshotFilter:
        """Return the equivalent filter for listings."""

    async def build_action_visibility(self) -> ActionVisibility:
        """Return the filter for listings of actions."""
