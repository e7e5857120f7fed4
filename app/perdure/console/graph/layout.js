// Where a graph's nodes and edges go.
import { Graph, layout } from "../vendor/dagre.js";

export const NODE = { width: 184, height: 52 };
const SMALL_GRAPH = 40;
// dagre adds a hidden node wherever an edge crosses a rank, and takes minutes over many thousands of them.
const MOST_CROSSED_RANKS = 900;

/** Each node's distance from the start, and its ancestors. */
function ancestry({ nodes, edges }) {
  const parents = Map.groupBy(edges, (edge) => edge.to);
  const found = new Map();
  const bits = new Map(nodes.map((node, at) => [node.id, 1n << BigInt(at)]));
  function visit(id) {
    if (found.has(id)) return found.get(id);
    const mine = { depth: 0, above: 0n, implied: 0n, bit: bits.get(id) };
    found.set(id, mine);
    for (const edge of parents.get(id) ?? []) {
      const parent = visit(edge.from);
      mine.depth = Math.max(mine.depth, parent.depth + 1);
      mine.above |= parent.above | parent.bit;
      mine.implied |= parent.above;
    }
    return mine;
  }
  nodes.forEach((node) => visit(node.id));
  return found;
}

/** The edges worth drawing, each marked with whether dagre can afford to route it. */
function chooseEdges(graph) {
  const nodes = ancestry(graph);
  const span = (edge) => nodes.get(edge.to).depth - nodes.get(edge.from).depth;
  // A plain edge that a longer path implies says nothing about order.
  const telling = (edge) => edge.label || edge.dashed || !(nodes.get(edge.to).implied & nodes.get(edge.from).bit);
  const placed = new Set();
  let left = MOST_CROSSED_RANKS;
  return graph.edges
    .filter(telling)
    .sort((a, b) => span(a) - span(b))
    .map((edge) => {
      const routed = !placed.has(edge.to) || (left -= span(edge)) > 0;
      placed.add(edge.to);
      return { ...edge, routed };
    });
}

function curve(points, across) {
  const steps = points.slice(1).map(({ x, y }, at) => {
    const last = points[at];
    const [midX, midY] = [(last.x + x) / 2, (last.y + y) / 2];
    return across ? `C${midX},${last.y} ${midX},${y} ${x},${y}` : `C${last.x},${midY} ${x},${midY} ${x},${y}`;
  });
  return `M${points[0].x},${points[0].y}${steps.join("")}`;
}

function arrange(graph, edges, across) {
  const sheet = new Graph({ multigraph: true });
  const ranker = graph.nodes.length > SMALL_GRAPH ? "tight-tree" : "network-simplex";
  sheet.setGraph({ rankdir: across ? "LR" : "TB", nodesep: 22, ranksep: across ? 44 : 34, marginx: 24, marginy: 24, ranker });
  // Numbers for names, since dagre keeps them as keys of plain objects.
  const keys = new Map(graph.nodes.map((node, at) => [node.id, `n${at}`]));
  for (const key of keys.values()) sheet.setNode(key, { ...NODE });
  const routes = edges.map((edge, at) => {
    const route = edge.label ? { width: Math.min(edge.label.length, 24) * 6.5 + 12, height: 18, labelpos: "c" } : {};
    if (edge.routed) sheet.setEdge(keys.get(edge.from), keys.get(edge.to), route, `e${at}`);
    return route;
  });
  layout(sheet);
  const port = (id, side) => {
    const { x, y } = sheet.node(keys.get(id));
    return across ? { x: x + (side * NODE.width) / 2, y } : { x, y: y + (side * NODE.height) / 2 };
  };
  return {
    width: sheet.graph().width,
    height: sheet.graph().height,
    nodes: graph.nodes.map((node) => ({ ...node, ...port(node.id, 0) })),
    edges: edges.map((edge, at) => {
      const { points = [], x, y } = routes[at];
      const bends = points.length > 3 || edge.label ? points.slice(1, -1) : [];
      return { ...edge, x, y, path: curve([port(edge.from, 1), ...bends, port(edge.to, -1)], across) };
    }),
  };
}

export const fitScale = (placed, view) => Math.min(1, view.width / placed.width, view.height / placed.height);

/** Top to bottom, unless left to right shows a small graph larger in `view`. */
export function place(graph, view) {
  const edges = chooseEdges(graph);
  const down = arrange(graph, edges, false);
  if (graph.nodes.length > SMALL_GRAPH) return down;
  const across = arrange(graph, edges, true);
  return fitScale(across, view) > fitScale(down, view) ? across : down;
}
