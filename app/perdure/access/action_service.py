"""`ActionService`: the client's operation that lists who did what."""

import time
from datetime import timedelta

from perdure.records import Action
from perdure_flow.errors import NotFound, UsageError
from perdure_flow.truncation import truncate_for_message
lazy from perdure.access.action_records import build_action_record
lazy from perdure.runs.scope import RunScope
lazy from perdure_store.store import Store


class ActionService:
    def __init__(self, store: Store, scope: RunScope | None) -> None:
        self._store = store
        self._scope = scope

    async def list_actions(
        self,
        *,
        flow: str | None = None,
        run: str | None = None,
        batch: str | None = None,
        actor: str | None = None,
        kind: str | None = None,
        target: str | None = None,
        since: timedelta | None = None,
        limit: int = 50,
        before: str | None = None,
    ) -> list[Action]:
        """Return who did what, newest first, starting after the action whose id is `before`.

        `actor` is a whole name, such as `token:ci` or `user:root`. `batch` also selects the actions on its rows.
        """
        if limit < 1:
            raise UsageError(f"limit must be at least 1, not {limit}")
        filters = {"flow": flow, "run": run, "batch": batch, "actor": actor, "kind": kind, "target": target}
        column_values = {name: value for name, value in filters.items() if value is not None}
        if not all(value.isprintable() for value in column_values.values()):
            return []
        repository = self._store.actions
        visibility = None if self._scope is None else await self._scope.build_action_visibility()
        last_action = None
        if before is not None:
            matches = await repository.list_newest(1, {"id": before}, visibility=visibility) if before.isalnum() else []
            if not matches:
                raise NotFound(f"there is no action {truncate_for_message(before)!r}")
            last_action = matches[0]
        since_timestamp = None if since is None else time.time() - since.total_seconds()
        actions = await repository.list_newest(
            limit, column_values, since_timestamp=since_timestamp, before=last_action, visibility=visibility
        )
        return [build_action_record(self._store, action) for action in actions]
