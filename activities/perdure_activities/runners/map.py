"""The runner of the `map` node."""

from typing import Any

from perdure_activities.reuse.items import record_items, reuse_items
from perdure_activities.runtime.dispatch import OpHandler
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Packed, StepResult
from perdure_flow.errors import StepError
from perdure_flow.nodes.control import MAX_ITERATIONS, Map
from perdure_flow.templates.jinja_environment import to_text
from perdure_flow.truncation import truncate_for_message

_MAX_INLINE_VARIABLE_BYTES = 200


def pack_body_variables(step: Step) -> dict[str, Packed]:
    """Render and pack the node's `vars`, which the nodes in its body can read."""
    return {
        name: step.packer.pack_value(step.scope[name], inline_bytes=_MAX_INLINE_VARIABLE_BYTES)
        for name in step.node.vars
    }


async def begin_map(node: Map, step: Step) -> StepResult:
    items = step.field("over")
    if not isinstance(items, list):
        actual = "null" if items is None else truncate_for_message(to_text(items))
        raise StepError("invalid_input", f"`over` must be a list, not {actual}")
    if len(items) > MAX_ITERATIONS:
        raise StepError("limit", f"`over` has more than {MAX_ITERATIONS:,} items")
    variables = pack_body_variables(step)
    packed_items = step.packer.pack_value(items)
    await record_items(step, items, packed_items)
    return ops.MAP_BEGIN.create_result(
        {"count": len(items), "concurrency": node.concurrency, "vars": variables}, packed_items
    )


async def save_item_outputs(node: Map, step: Step) -> StepResult:
    """Save the item's outputs, or the error of an item whose failure the map tolerates."""
    extra = ops.MAP_ITEM.get_extra(step.input)
    error = extra.get("error")
    if error is not None:
        output = step.packer.pack({"error": error})
    elif "output" in extra:
        output = extra["output"]
    else:
        output = step.packer.pack(step.base_scope.render(node.outputs))
    status = "completed" if error is None else "failed"
    step.writes.append(
        step.store.journal.build_node_write(
            step.run.id, extra["at"], "item", status, rank=step.call.rank, output=output, error=error
        )
    )
    step.needs_durable_commit = True
    return ops.MAP_ITEM.create_result({})


async def collect_results(node: Map, step: Step) -> dict[str, Any]:
    extra = ops.MAP_CLOSE.get_extra(step.input)
    item_paths = [f"{extra['at']}[{index}]" for index in range(extra["count"])]
    results = await step.store.blobs.unpack_all(await step.store.journal.load_outputs(step.run.id, item_paths))
    failures = []
    for index in extra.get("failed", ()):
        failures.append({"index": index, "error": results[index]["error"]})
        results[index] = None
    if node.max_failures is None and not failures:
        return {"results": results}
    return {"results": results, "failures": failures}


OP_HANDLERS: dict[str, OpHandler] = {
    ops.MAP_BEGIN.name: begin_map,
    ops.MAP_REUSE.name: reuse_items,
    ops.MAP_ITEM.name: save_item_outputs,
    ops.MAP_CLOSE.name: collect_results,
}
