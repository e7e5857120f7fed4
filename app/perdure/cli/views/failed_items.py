"""Describes the items that failed within a map's `max_failures`, which a run's status does not reveal."""

from perdure.cli.output import format_count, format_line
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import RunRecord

_MAX_LISTED_ITEMS = 5
_BODY_NODE_TYPES = ("map", "loop", "flow")


async def format_failed_items(client: AsyncClient, record: RunRecord) -> list[str]:
    """Return the lines that count the failed items at any depth and list the first ones, or no lines."""
    if not any(node.type in _BODY_NODE_TYPES for node in record.nodes.values()):
        return []
    components = await client.get_components()
    store = components.store
    nodes = await store.journal.list_nodes(record.id, with_outputs=False)
    items = [node for node in nodes if node.type == "item" and node.status == "failed"]
    if not items:
        return []
    lines = [f"{format_count(len(items), 'item', 'items')} failed within max_failures, and gave null:"]
    for item in items[:_MAX_LISTED_ITEMS]:
        error = store.database.decode_json(item.error)
        lines.append(f"  {item.path} ({error['type']}): {format_line(error['message'])}")
    if len(items) > _MAX_LISTED_ITEMS:
        lines.append(f"  and {len(items) - _MAX_LISTED_ITEMS:,} more: perdure show {record.id} --steps")
    if record.status == "completed":
        lines.append(f"To run the failed items again, and reuse the others: perdure rerun {record.id}")
    return lines
