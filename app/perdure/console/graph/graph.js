// A flow's graph. It lies in an ordinary scrolling box, so touch, wheel and focus all move it natively.
import { clip } from "../lib/format.js";
import { useSize } from "../lib/hooks.js";
import { classes, Component, html, useEffect, useLayoutEffect, useMemo, useRef, useState } from "../lib/ui.js";
import { Button, StatusIcon, TypeIcon } from "../parts/basics.js";
import { fitScale, NODE, place } from "./layout.js";

const READABLE_SCALE = 0.6;
const DIRECTIONS = { ArrowRight: [1, 0], ArrowLeft: [-1, 0], ArrowDown: [0, 1], ArrowUp: [0, -1] };

/** Renders only when a prop changes, since a large run redraws many times a second. */
class Steady extends Component {
  shouldComponentUpdate(next) {
    return Object.keys(next).some((name) => next[name] !== this.props[name]);
  }
}

class Node extends Steady {
  render({ node, status, note, selected, tabbable }) {
    const { id, type, x, y } = node;
    const style = { left: `${x - NODE.width / 2}px`, top: `${y - NODE.height / 2}px`, width: `${NODE.width}px`, height: `${NODE.height}px` };
    return html`<button type="button" class="node" style=${style} data-node=${id} data-status=${status} title=${node.description ?? id} aria-label=${[id, type, status].filter(Boolean).join(", ")} aria-pressed=${selected} tabindex=${tabbable ? 0 : -1}>
      <span class="tile" data-type=${type}><${TypeIcon} type=${type} /></span>
      <span class="node-text"><strong>${id}</strong><small>${note ?? node.note ?? type}</small></span>
      ${status && html`<${StatusIcon} status=${status} type=${type} />`}
    </button>`;
  }
}

class Edge extends Steady {
  render({ edge, state }) {
    return html`<g class=${classes("edge", state, edge.dashed && "dashed")}>
      <path d=${edge.path} marker-end="url(#arrow)" />
      ${edge.label && edge.routed && html`<text x=${edge.x} y=${edge.y}>${clip(edge.label, 24)}</text>`}
    </g>`;
  }
}

function edgeState(source, target) {
  const to = target.status;
  if ([source, target].some(({ status, hasOutputs }) => status === "skipped" && !hasOutputs)) return "unused";
  if (to === "running") return "active";
  return to && to !== "pending" && "taken";
}

function nearest(nodes, from, [right, down]) {
  const scored = nodes.map((node) => {
    const [x, y] = [node.x - from.x, node.y - from.y];
    const ahead = x * right + y * down;
    return { node, distance: ahead > 1 ? ahead + 2 * Math.abs(x * down + y * right) : Infinity };
  });
  return scored.reduce((best, each) => (each.distance < best.distance ? each : best), { distance: Infinity }).node;
}

function drag(event) {
  if (event.pointerType !== "mouse" || event.button !== 0 || event.target.closest(".node")) return;
  const box = event.currentTarget;
  if (event.target === box && (event.offsetX > box.clientWidth || event.offsetY > box.clientHeight)) return;
  box.setPointerCapture(event.pointerId);
  box.onpointermove = (move) => box.scrollBy(-move.movementX, -move.movementY);
  box.onlostpointercapture = () => (box.onpointermove = null);
}

function Canvas({ graph, view, selected, onSelect, stateOf }) {
  const box = useRef();
  const centre = useRef();
  const placed = useMemo(() => place(graph, view), [JSON.stringify(graph)]);
  const [zoom, setZoom] = useState();
  const [focused, setFocused] = useState();
  const scale = zoom ?? Math.max(READABLE_SCALE, fitScale(placed, view));
  const find = (id) => placed.nodes.find((node) => node.id === id);
  const current = find(focused) ?? find(selected) ?? placed.nodes[0];

  const centreOn = ({ x, y }) => box.current.scrollTo(x * scale - view.width / 2, y * scale - view.height / 2);
  function zoomTo(next) {
    const { scrollLeft, scrollTop } = box.current;
    centre.current = { x: (scrollLeft + view.width / 2) / scale, y: (scrollTop + view.height / 2) / scale };
    setZoom(Math.min(2, Math.max(0.02, next)));
  }
  useLayoutEffect(() => centreOn(centre.current ?? current), [zoom, placed]);
  useEffect(() => {
    const node = find(selected);
    const { scrollLeft, scrollTop } = box.current;
    const inside = (at, start, length) => at * scale > start + 30 && at * scale < start + length - 30;
    if (node && !(inside(node.x, scrollLeft, view.width) && inside(node.y, scrollTop, view.height))) centreOn(node);
  }, [selected]);

  function press(event) {
    const factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(factor || DIRECTIONS[event.key])) return;
    event.preventDefault();
    if (factor) return zoomTo(scale * factor);
    const next = nearest(placed.nodes, current, DIRECTIONS[event.key]);
    if (next) box.current.querySelector(`[data-node="${CSS.escape(next.id)}"]`).focus();
  }
  function wheel(event) {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomTo(scale * Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 100));
  }
  const nodeAt = (event) => event.target.closest(".node")?.dataset.node;
  const states = new Map(placed.nodes.map((node) => [node.id, stateOf?.(node) ?? {}]));
  const extent = (factor) => ({ width: `${Math.floor(placed.width * factor)}px`, height: `${Math.floor(placed.height * factor)}px` });
  return html`<div ref=${box} class="graph-box" role="group" aria-label="Graph" onKeyDown=${press} onWheel=${wheel} onPointerDown=${drag} onFocusIn=${(event) => setFocused(nodeAt(event))} onClick=${(event) => nodeAt(event) && onSelect(nodeAt(event))}>
      <div class="graph-extent" style=${extent(scale)}>
        <div class="graph-sheet" style=${{ ...extent(1), transform: `scale(${scale})` }}>
          <svg width=${placed.width} height=${placed.height} aria-hidden="true">
            <marker id="arrow" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="8" markerHeight="8" markerUnits="userSpaceOnUse" orient="auto"><path d="M1 1 7 4 1 7z" /></marker>
            ${placed.edges.map((edge) => html`<${Edge} edge=${edge} state=${edgeState(states.get(edge.from), states.get(edge.to))} />`)}
          </svg>
          ${placed.nodes.map((node) => html`<${Node} key=${node.id} node=${node} status=${states.get(node.id).status} note=${states.get(node.id).note} selected=${node.id === selected} tabbable=${node === current} />`)}
        </div>
      </div>
    </div>
    ${placed.nodes.length > 20 && html`<${Finder} nodes=${placed.nodes} onSelect=${onSelect} />`}
    <div class="graph-zoom">
      <${Button} kind="quiet small" icon="plus" label="Zoom in" onClick=${() => zoomTo(scale * 1.25)} />
      <${Button} kind="quiet small" icon="minus" label="Zoom out" onClick=${() => zoomTo(scale * 0.8)} />
      <${Button} kind="quiet small" icon="maximize" label="Fit the graph" onClick=${() => zoomTo(fitScale(placed, view))} />
    </div>`;
}

function Finder({ nodes, onSelect }) {
  const options = useMemo(() => nodes.map(({ id }) => html`<option value=${id} />`), [nodes]);
  const choose = ({ currentTarget: { value } }) => nodes.some(({ id }) => id === value) && onSelect(value);
  return html`<input class="graph-find" type="search" list="node-names" placeholder="Find a node" aria-label="Find a node" onInput=${choose} />
    <datalist id="node-names">${options}</datalist>`;
}

/** `stateOf(node)` gives a node's `status` and `note` in a run. `children` float over the graph. */
export function Graph({ children, ...props }) {
  const ref = useRef();
  const view = useSize(ref);
  return html`<div ref=${ref} class="graph">
    ${view && props.graph.nodes.length > 0 && html`<${Canvas} ...${props} view=${view} />`}${children}
  </div>`;
}
