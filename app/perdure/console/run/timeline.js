// Every step against time, as a tree. Only the rows in view are built.
import { duration, plural, seconds } from "../lib/format.js";
import { useSize } from "../lib/hooks.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Icon, Select, StatusIcon } from "../parts/basics.js";

const ROW = 28;
const SPARE_ROWS = 8;
const FILTERS = [["", "All steps"], ["running", "Running"], ["waiting", "Waiting"], ["paused", "Paused"], ["failed", "Failed"], ["uncertain", "Uncertain"]];

function unfold(step, opened, depth = 0, rows = []) {
  for (const child of step.inOrder) {
    rows.push({ step: child, depth });
    if (opened.has(child.path)) unfold(child, opened, depth + 1, rows);
  }
  return rows;
}

function Row({ step, depth, flat, at, open, selected, span, onSelect, onToggle }) {
  const { status, started, finished } = step.state;
  const end = finished ?? span.end;
  const share = (time) => `${Math.min(100, Math.max(0, (100 * time) / (span.end - span.start)))}%`;
  const timed = Number.isFinite(started) && status !== "skipped" && !step.reused;
  const branches = !flat && step.children.length > 0;
  function toggle(event) {
    event.stopPropagation();
    onToggle();
  }
  return html`<div class="step" id="step-${at}" role="treeitem" style=${{ top: `${at * ROW}px` }} data-status=${status} aria-label="${step.path}, ${status}" aria-level=${depth + 1} aria-selected=${selected} aria-expanded=${branches ? open : undefined} onClick=${onSelect}>
    <span class="step-name" style=${{ paddingLeft: `${depth * 16}px` }}>
      <span class="step-toggle" onClick=${branches ? toggle : undefined}>${branches && html`<${Icon} name="chevron-right" />`}</span>
      <${StatusIcon} status=${status} type=${step.type} /><span class="name">${flat ? step.path : step.name}</span>
    </span>
    <span class="step-track">${timed && html`<span style=${{ left: share(started - span.start), width: share(end - started) }} />`}</span>
    <span class="step-time">${timed ? duration(end - started) : step.reused ? "reused" : status}</span>
  </div>`;
}

export function Timeline({ record, steps, path, onSelect }) {
  const box = useRef();
  const view = useSize(box);
  const [top, setTop] = useState(0);
  const [filter, setFilter] = useState("");
  const [opened, setOpened] = useState(new Set());
  const rows = filter
    ? [...steps.all.values()].filter((step) => (step.held === "paused" && step.status === "running" ? "paused" : step.status) === filter).map((step) => ({ step, depth: 0 }))
    : unfold(steps.root, opened);
  const current = rows.findIndex(({ step }) => step.path === path);
  const toggle = ({ path: at }) => setOpened((old) => new Set(old.has(at) ? [...old].filter((each) => each !== at) : [...old, at]));

  // A step chosen elsewhere is opened and brought into view.
  useEffect(() => {
    if (box.current === document.activeElement) return;
    setOpened((old) => new Set([...old, ...steps.around(path).map((step) => step.path)]));
  }, [path]);
  useLayoutEffect(() => {
    const { scrollTop, clientHeight } = box.current;
    if (current >= 0) box.current.scrollTop = Math.min(current * ROW, Math.max(scrollTop, (current + 1) * ROW - clientHeight));
  }, [path, current >= 0]);

  function press(event) {
    const step = rows[current]?.step;
    const page = Math.floor(view.height / ROW);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity };
    if (event.altKey || event.metaKey || !rows.length) return;
    if (event.key in moves) onSelect(rows[Math.min(rows.length - 1, Math.max(0, current + moves[event.key]))].step.path);
    else if (event.key === "ArrowRight" && step) opened.has(path) || toggle(step);
    else if (event.key === "ArrowLeft" && step) opened.has(path) && step.children.length ? toggle(step) : onSelect(step.parent.path || path);
    else return;
    event.preventDefault();
  }
  const span = { start: seconds(record.created), end: seconds(record.finished) ?? Date.now() / 1000 };
  const first = Math.max(0, Math.min(Math.floor(top / ROW), rows.length) - SPARE_ROWS);
  const shown = rows.slice(first, first + Math.ceil((view?.height ?? 0) / ROW) + 2 * SPARE_ROWS);
  return html`<div class="panel-head">
      <h2>Timeline</h2><span class="muted grow">${plural(steps.all.size, "step")}</span>
      <${Select} label="Steps to show" options=${FILTERS} value=${filter} onChange=${setFilter} />
    </div>
    <div ref=${box} class="timeline" role="tree" aria-label="Steps" tabindex="0" aria-activedescendant=${current >= 0 ? `step-${current}` : undefined} onKeyDown=${press} onScroll=${(event) => setTop(event.currentTarget.scrollTop)}>
      <div class="timeline-rows" style=${{ height: `${rows.length * ROW}px` }}>
        ${shown.map((row, at) => html`<${Row} key=${row.step.path} ...${row} flat=${Boolean(filter)} at=${first + at} span=${span} open=${opened.has(row.step.path)} selected=${row.step.path === path} onSelect=${() => onSelect(row.step.path)} onToggle=${() => toggle(row.step)} />`)}
      </div>
    </div>`;
}
