// The progress of the server's retries, and the result of each one that this tab has seen running.
import { api } from "../lib/api.js";
import { count, plural } from "../lib/format.js";
import { useAction, useLoad } from "../lib/hooks.js";
import { createStore } from "../lib/store.js";
import { html } from "../lib/ui.js";
import { Button, Fold, Loaded, Notice, Problem, Status } from "../parts/basics.js";
import { toast } from "../parts/overlays.js";
import { RetryItems } from "./retry-items.js";

const ACTIVE_POLL_INTERVAL_MILLISECONDS = 1000;
const IDLE_POLL_INTERVAL_MILLISECONDS = 5000;
const TITLE_PREFIXES = { running: "Retrying", finished: "Retried", stopped: "Stopped the retry of" };
const COUNT_LABELS = { pending: "not started", error: "could not be retried" };
const STATUS_COLUMN = ["Status", ({ status }) => html`<${Status} status=${status} />`];

/** The ids of the retries that stay on the page after they end, until they are dismissed. */
const trackedIds = createStore(new Set());

export function trackRetry({ id }) {
  if (!trackedIds.get().has(id)) trackedIds.set(trackedIds.get().union(new Set([id])));
}

const dismissRetry = ({ id }) => trackedIds.set(trackedIds.get().difference(new Set([id])));
const isRunning = (retry) => retry.status === "running";

async function loadRetries(signal) {
  const retries = await api.get(["retries"], {}, signal);
  for (const retry of retries.filter(isRunning)) trackRetry(retry);
  return retries;
}

function UnrecoveredItems({ retry }) {
  const loaded = useLoad((signal) => api.get(["retries", retry.id], {}, signal), [retry.id]);
  const renderItems = ({ items }) =>
    html`<${RetryItems} items=${items.filter(({ status }) => status !== "completed")} column=${STATUS_COLUMN} />`;
  return html`<${Loaded} from=${loaded}>${renderItems}<//>`;
}

function RetryNotice({ retry, onStop }) {
  const stop = useAction(async () => {
    await api.post(["retries", retry.id, "stop"]);
    toast("The retry starts no more runs. Those in progress continue.");
    onStop();
  });
  const summary = Object.entries(retry.counts)
    .filter(([, itemCount]) => itemCount > 0)
    .map(([status, itemCount]) => `${count(itemCount)} ${COUNT_LABELS[status] ?? status}`)
    .join(", ");
  const unrecoveredCount = retry.total - retry.counts.completed;
  const finalTone = unrecoveredCount > retry.counts.skipped ? "waiting" : "completed";
  const action = isRunning(retry)
    ? retry.counts.pending > 0 && html`<${Button} requiredRole="operator" kind="small" icon="square" busy=${stop.busy} onClick=${stop.run}>Stop the retry<//>`
    : html`<${Button} kind="quiet small" icon="x" label="Dismiss" onClick=${() => dismissRetry(retry)} />`;
  const title = `${TITLE_PREFIXES[retry.status]} ${plural(retry.total - retry.counts.skipped, "run")}`;
  return html`<${Notice} status=${isRunning(retry) ? "running" : finalTone} title=${title} action=${action}>
      ${[summary, ...retry.messages].join("\n")}
    <//>
    <${Problem} error=${stop.error} />
    ${!isRunning(retry) &&
    unrecoveredCount > 0 &&
    html`<${Fold} title="${plural(unrecoveredCount, "run")} did not complete"><${UnrecoveredItems} retry=${retry} /><//>`}`;
}

export function RetryProgress() {
  const ids = trackedIds.use();
  const getInterval = (retries) => (retries?.some(isRunning) ? ACTIVE_POLL_INTERVAL_MILLISECONDS : IDLE_POLL_INTERVAL_MILLISECONDS);
  const { data: retries = [], reload } = useLoad(loadRetries, [], { every: getInterval, version: ids });
  return retries.filter(({ id }) => ids.has(id)).map((retry) => html`<${RetryNotice} key=${retry.id} retry=${retry} onStop=${reload} />`);
}
