// The tree of a run's steps, kept up to date from its events and from the stored records.
import { seconds } from "../lib/format.js";
import { canRestart, listSuspendedSteps, markReusedPasses, reopenStep } from "../recovery/step-states.js";

const OPEN = ["running", "waiting", "interrupted"];
const UNDO = "~undo";
const ITEM = /(?:~\d+)?\[(\d+)\]$/;

export const isOpen = (status) => OPEN.includes(status);

/** `each[3].fetch` is inside `each[3]`, and that inside `each`. A tool call, `agent[2:0].refund`, is inside `agent`. */
export function parentPath(path) {
  if (ITEM.test(path)) return path.replace(ITEM, "");
  return path.slice(0, Math.max(0, path.lastIndexOf("."))).replace(/(~\d+)?(\[\d+:\d+\])?$/, "");
}

/** The id in the flow's graph of the node at `path`. */
export const drawnId = (path) => path.replace(/\[[\d:]+\]|~\w+/g, "");

export class Step {
  status = "pending";
  children = [];
  text = "";
  thought = "";
  tool_call = "";

  constructor(path, parent) {
    const index = ITEM.exec(path)?.[1];
    Object.assign(this, { path, parent, index: index && Number(index) });
    this.isUndo = path.endsWith(UNDO);
    this.name = index ? path.slice(parent.path.length) : path.slice(path.lastIndexOf(".") + 1).replace(UNDO, " (undo)");
  }

  /** Its status and times. An item or pass has none of its own, and spans its nodes. */
  get state() {
    const { status, started, finished } = this.#ownState;
    if (this.held === "paused" && ["running", "completed"].includes(status)) return { status: "paused", started, finished };
    return { status: this.held && status === "running" ? "waiting" : status, started, finished };
  }

  get #ownState() {
    if (this.index === undefined || !this.children.length) return this;
    const has = (status) => this.children.some((child) => child.status === status);
    const status = ["completed", "failed"].includes(this.status) ? this.status : ([...OPEN, "uncertain", "failed", "cancelled"].find(has) ?? "completed");
    const times = (name) => this.children.map((child) => child[name]).filter(Boolean);
    return { status, started: Math.min(...times("started")), finished: isOpen(status) ? null : Math.max(...times("finished")) };
  }

  get inOrder() {
    if (this.children[0]?.index !== undefined && this.sorted !== this.children.length) {
      this.sorted = this.children.sort((a, b) => a.index - b.index).length;
    }
    return this.children;
  }

  startOver() {
    Object.assign(this, { text: "", thought: "", tool_call: "", turnEnded: false });
  }
}

export class Steps {
  root = new Step("");
  all = new Map();
  /** The step whose answer is worth watching. It stays the same until it ends, so that the view holds still. */
  speaker;
  #held = [];

  get(path) {
    return this.all.get(path);
  }

  ensure(path) {
    if (!path) return this.root;
    if (!this.all.has(path)) {
      const step = new Step(path, this.ensure(parentPath(path)));
      step.parent.children.push(step);
      this.all.set(path, step);
    }
    return this.all.get(path);
  }

  /** The step at `path`, and then each that holds it. */
  around(path) {
    const found = [];
    for (let step = this.get(path); step?.path; step = step.parent) found.push(step);
    return found;
  }

  /** An agent or a body is shown as waiting while the run waits for a request inside it. */
  hold({ status, requests }) {
    for (const step of this.#held) step.held = false;
    this.#held = status === "waiting" ? requests.flatMap(({ node }) => this.around(node)) : [];
    if (status === "paused") this.#held = listSuspendedSteps(this);
    for (const step of this.#held) step.held = status;
  }

  /** Records and events overtake each other, so neither takes a finished step back to running, unless it failed. */
  load(records, runIsOver) {
    for (const [path, { output, ...record }] of Object.entries(records)) {
      const step = this.ensure(path);
      if (step.finished && !record.finished && !runIsOver && !canRestart(step)) continue;
      Object.assign(step, record, { started: seconds(record.started), finished: seconds(record.finished) });
    }
    markReusedPasses(this);
  }

  apply({ type, node, time, text, data }) {
    if (!node) return;
    const step = this.ensure(node);
    if (type === "node_finished") {
      // Only the record says `uncertain`; the event has the status that the step ended with.
      const status = step.status === "uncertain" && data.status !== "completed" ? step.status : data.status;
      Object.assign(step, { status, error: data.error ?? (status === "skipped" ? step.error : null), retry: null });
      step.started ??= time;
      step.finished ??= time;
      if (step !== this.speaker && data.status === "completed" && step.parent !== this.root) step.startOver();
    } else if (type === "text" || type === "thought" || type === "tool_call") {
      if (step.turnEnded) step.startOver();
      step[type] += text;
      step.retry = null;
      if (!isOpen(this.speaker?.status) && isOpen(step.status)) this.speaker = step;
    } else if (type === "restart") step.startOver();
    else if (type === "progress" && !data.outage) step.progress = text;
    else if (type === "reminder") step.reminderCount = (step.reminderCount ?? 0) + 1;
    else if (type === "retry") step.retry = text;
    else if (type === "node_started" || type === "request" || type === "answered") {
      reopenStep(step, time);
      step.type ??= data.type;
      step.started ??= time;
      step.parent.turnEnded = true;
      if (!step.finished) step.status = type === "request" ? "waiting" : "running";
    }
  }
}
