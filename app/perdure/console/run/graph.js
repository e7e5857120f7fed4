// The level of the graph that holds the chosen step, coloured by state.
import { Graph } from "../graph/graph.js";
import { levelOf, Trail } from "../graph/levels.js";
import { count, duration, plural } from "../lib/format.js";
import { html, useMemo } from "../lib/ui.js";
import { countCompletedIterations, countFailedItems, isSkippedAfterFailure } from "../recovery/step-states.js";
import { drawnId, isOpen, parentPath } from "./steps.js";

const UNDO_NOTES = {
  completed: "undone",
  failed: "undo failed",
  uncertain: "undo uncertain",
  waiting: "undo waiting",
  skipped: "not undone",
  cancelled: "not undone",
};

/** The drawn level around `path`, what its nodes' paths start with, and the node on it to mark. */
function locate(nodes, path) {
  for (let at = path; at; at = parentPath(at)) {
    const node = nodes.get(drawnId(at));
    if (node && at.endsWith("]")) return { parent: node.id, prefix: `${at}.` };
    if (node) return { parent: node.parent, prefix: at.slice(0, at.lastIndexOf(".") + 1), name: node.name };
  }
  return { parent: null, prefix: "" };
}

function noteOn(step, undo) {
  if (undo) return UNDO_NOTES[undo.status] ?? "undoing";
  if (step.reused) return "reused";
  if (isSkippedAfterFailure(step)) return "failed, skipped";
  if (step.type === "map" || step.type === "loop") {
    const open = isOpen(step.status) ? step.children.filter((item) => isOpen(item.state.status)).length : 0;
    const failedCount = countFailedItems(step);
    const failedNote = failedCount ? ` · ${count(failedCount)} failed` : "";
    if (step.state.status === "paused") return `${count(countCompletedIterations(step))} done${failedNote}`;
    if (open) return `${count(step.children.length - open - failedCount)} done · ${count(open)} active${failedNote}`;
    if (step.children.length) return step.type === "map" ? plural(step.children.length, "item") + failedNote : plural(step.children.length, "pass", "passes");
  }
  if (step.type === "wait" && step.status === "waiting") return "awaits an event";
  if (step.status === "failed") return step.error?.type ?? step.status;
  if (step.status !== "completed") return step.retry ? "retrying" : step.state.status;
  const tokens = step.usage?.total_tokens;
  return duration(step.finished - step.started) + (tokens ? ` · ${count(tokens)} tok` : "");
}

/** Only a step that a person `chose` opens its level; one that is merely followed marks what holds it. */
export function RunGraph({ graph, steps, path, chose, onSelect }) {
  const nodes = useMemo(() => new Map(graph.nodes.map((node) => [node.id, node])), [graph]);
  const { parent, prefix, name } = locate(nodes, chose ? path : path?.match(/^\w+/)?.[0]);
  const level = useMemo(() => levelOf(graph, parent), [graph, parent]);
  function stateOf({ id }) {
    const step = steps.get(prefix + id);
    return step ? { status: step.state.status, hasOutputs: isSkippedAfterFailure(step), note: noteOn(step, steps.get(`${step.path}~undo`)) } : { status: "pending" };
  }
  const inside = prefix.slice(0, -1);
  return html`<${Graph} key=${parent} graph=${level} selected=${name} stateOf=${stateOf} onSelect=${(id) => onSelect(prefix + id)}>
    ${parent && html`<${Trail} inside=${inside} onLeave=${() => onSelect(inside.replace(/(~\d+)?(\[\d+\])?$/, ""))} />`}
  <//>`;
}
