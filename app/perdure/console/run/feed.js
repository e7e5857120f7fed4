// All that is known of one run, kept fresh while it is under way.
import { api } from "../lib/api.js";
import { watch } from "../lib/events.js";
import { sleep, useLoad } from "../lib/hooks.js";
import { isText } from "../lib/json.js";
import { useEffect, useMemo, useState } from "../lib/ui.js";
import { RetryWaits } from "../recovery/retry-waits.js";
import { Steps } from "./steps.js";

const CHANGES_THE_RECORD = new Set(["node_finished", "request", "answered", "run_waiting", "run_paused", "run_resumed", "run_finished"]);
// No event tells of a lost worker.
const QUIET_MILLISECONDS = 3000;
const MAX_NESTED_MODEL_STEPS = 10;

class Feed {
  steps = new Steps();
  retryWaits = new RetryWaits();
  resumeCount = 0;
  record;
  error;
  /** The latest note on the run as a whole. */
  progress;
  #wake = new AbortController();
  #drawing;

  /** `restart` replaces this feed with a new one, for a finished run that has been reopened. */
  constructor(id, withSteps, draw, restart) {
    Object.assign(this, { id, withSteps, draw, restart });
  }

  refresh = () => this.#wake.abort();

  /** The open requests of a step and of those inside it. */
  requestsIn(path) {
    return this.record.requests.filter(({ node }) => node === path || this.steps.around(node).some((step) => step.path === path));
  }

  async follow(signal) {
    const over = new AbortController();
    let watching;
    while (!signal.aborted) {
      const began = performance.now();
      this.#wake = new AbortController();
      await this.#load(signal);
      this.draw({});
      if (this.error ? this.error.status === 404 : this.record.finished) break;
      watching ??= watch(this.id, this.#take, AbortSignal.any([signal, over.signal]));
      // The larger the run, the less often it is read, so that watching never costs the server much.
      await sleep(Math.min(10_000, Math.max(150, 5 * (performance.now() - began))), signal);
      do await sleep(this.#wake.signal.aborted ? 0 : QUIET_MILLISECONDS, AbortSignal.any([signal, this.#wake.signal]));
      while (document.hidden && !signal.aborted && !this.#wake.signal.aborted);
    }
    over.abort();
  }

  async #load(signal) {
    try {
      const record = await api.get(["runs", this.id], {}, signal);
      if (this.withSteps) this.steps.load(await api.get(["runs", this.id, "steps"], { outputs: false }, signal), record.finished);
      this.steps.hold(record);
      Object.assign(this, { record, error: undefined });
    } catch (error) {
      this.error = error;
    }
  }

  #take = (event) => {
    this.steps.apply(event);
    this.retryWaits.applyEvent(event);
    if (event.type === "run_resumed") this.resumeCount += 1;
    this.progress = event.type === "progress" && !event.node ? event.text : undefined;
    if (CHANGES_THE_RECORD.has(event.type)) this.refresh();
    this.#drawing ??= setTimeout(() => {
      this.#drawing = undefined;
      this.draw({});
    }, 40 + this.steps.all.size / 50);
  };
}

/** Whether the `text` of a step is a model's prose: not its JSON, and not the fallback value of a failed step. */
export const isModelProse = ({ type, output }) =>
  type === "llm" && isText(output?.text) && (output.data ?? null) === null && !output.error;

async function loadNestedModelSteps(run, signal) {
  const steps = Object.entries(await api.get(["runs", run, "steps"], { outputs: false }, signal));
  const nested = steps.filter(([path, { type, status }]) => path.includes(".") && type === "llm" && status === "completed");
  return Promise.all(nested.slice(-MAX_NESTED_MODEL_STEPS).map(([node]) => api.get(["runs", run, "step"], { node }, signal)));
}

/** Returns a function that tells whether an output of `record` is a model's prose verbatim, and so is Markdown. */
export function useMarkdownTest(record) {
  const nodes = Object.values(record.nodes);
  const isProseOf = (steps, value) => isText(value) && steps.some((step) => isModelProse(step) && step.output.text.trim() === value.trim());
  const hasNestedModel = nodes.some(({ type, usage, reused }) => ["flow", "loop", "map"].includes(type) && (usage || reused));
  const needsNested = hasNestedModel && Object.values(record.outputs).some((value) => isText(value) && !isProseOf(nodes, value));
  const nested = useLoad((signal) => (needsNested ? loadNestedModelSteps(record.id, signal) : []), [record.id, needsNested]);
  return (value) => isProseOf([...nodes, ...(nested.data ?? [])], value);
}

export function useFeed(id, { withSteps = true } = {}) {
  const [, draw] = useState();
  const [generation, setGeneration] = useState(0);
  const feed = useMemo(() => new Feed(id, withSteps, draw, () => setGeneration(generation + 1)), [id, generation]);
  useEffect(() => {
    const stop = new AbortController();
    feed.follow(stop.signal);
    return () => stop.abort();
  }, [feed]);
  return feed;
}
