"""Releasing the held notifications of batches that have finished."""

from typing import Any

from perdure_activities.notifications.notifier import MAX_TEXT_LENGTH
from perdure_flow.truncation import truncate_for_message
from perdure_store.repositories.notifications import StoredNotification
from perdure_store.store import Store


async def release_finished_batches(store: Store) -> bool:
    """Release or delete each held notification whose batch has no unfinished row. Return whether there was one."""
    has_changed = False
    for notification in await store.notifications.list_held():
        if not (await store.batch_rows.get_progress(notification.subject)).has_unfinished_rows:
            await _release_notification(store, notification)
            has_changed = True
    return has_changed


async def _release_notification(store: Store, notification: StoredNotification) -> None:
    row_counts = (await store.batch_rows.count_by_status(notification.subject)).by_status
    counts = {status: row_counts.get(status, 0) for status in ("completed", "failed", "cancelled")}
    row_count = sum(row_counts.values())
    if sum(counts.values()) < row_count:  # Its failed rows have just been reopened.
        return
    event = "failed" if counts["failed"] else "completed"
    is_cancelled = counts["cancelled"] and not counts["failed"]
    is_pruned = await store.batches.get(notification.subject) is None
    if is_cancelled or is_pruned or event not in notification.body["route"]["receiver"]["events"]:
        await store.notifications.delete_held(notification.id)
        return
    details = {
        "status": "cancelled" if counts["cancelled"] else event,
        "error": await _find_first_error(store, notification.subject),
        "rows": {"rows": row_count, **counts},
    }
    await store.notifications.release_held(notification.id, event, {**notification.body, **details})


async def _find_first_error(store: Store, batch_id: str) -> dict[str, Any] | None:
    for result in await store.batch_rows.list_results(batch_id, after=0, limit=1, status="failed"):
        cells = store.database.decode_json(result.cells)
        input_error = {"type": "invalid_input", "message": cells["error"], "attempts": 0, "node": None}
        error = store.database.decode_json(result.error) or input_error
        return {**error, "message": truncate_for_message(f"row {cells['number']}: {error['message']}", MAX_TEXT_LENGTH)}
    return None
