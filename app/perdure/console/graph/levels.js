// The API's graph is flat. It is drawn one level at a time: the flow, or the body of one map, loop or subflow.
import { html } from "../lib/ui.js";
import { Button } from "../parts/basics.js";

export function levelOf(graph, parent = null) {
  const nodes = graph.nodes.filter((node) => node.parent === parent);
  const names = new Map(nodes.map((node) => [node.id, node.name]));
  return {
    nodes: nodes.map(({ name, type, model, description }) => ({ id: name, type, description, note: model ? `${type} · ${model}` : type })),
    edges: graph.edges
      .filter((edge) => names.has(edge.target))
      .map(({ source, target, label, kind }) => ({ from: names.get(source), to: names.get(target), label, dashed: kind === "error" })),
  };
}

export const Trail = ({ inside, onLeave }) =>
  html`<div class="graph-trail">
    <${Button} kind="quiet small" icon="arrow-left" label="Leave ${inside}" onClick=${onLeave} />${inside}
  </div>`;
