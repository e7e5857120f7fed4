"""Deriving a node's outcome from its row in the store."""

from typing import Literal, NamedTuple

from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.payloads import Packed
from perdure_store.database import Database
from perdure_store.rows import ReusableStep, StoredNode


class Outcome(NamedTuple):
    status: Literal["ran", "skipped", "diverted"]
    value: Packed | None


def get_outcome(database: Database, site: NodeSite, row: StoredNode | ReusableStep) -> Outcome | None:
    """Return the outcome that later nodes saw, or None if the node at `site` did not finish.

    A failure is an outcome if `on_error` handled it, or if it was reported to a model.
    """
    output = database.decode_json(row.output)
    if row.status == "skipped" and output is None:
        return Outcome("skipped", None)
    if row.status in ("completed", "skipped"):
        return Outcome("ran", output)
    if row.status != "failed":
        return None
    planned_node = site.planned_node
    policy = planned_node.on_error if planned_node.has_policy_for(database.decode_json(row.error)["type"]) else None
    if policy == "output":
        has_outputs = {key.removeprefix("@") for key in output} >= site.node.get_output_schemas(site).keys()
        return Outcome("ran", output) if has_outputs else None
    is_tool = planned_node.ref == site.module.get_tool_ref(site.name)
    return Outcome("diverted", output) if policy == "run" or is_tool else None
