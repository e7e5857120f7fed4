// The notices that explain a pause, a wait before a retry, and the failures that a run continued after.
import { count, duration, plural } from "../lib/format.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Fold, Notice } from "../parts/basics.js";
import { countFailedItems, isSkippedAfterFailure } from "./step-states.js";

const ShowButton = ({ path, onSelect }) => html`<${Button} kind="small" onClick=${() => onSelect(path)}>Show<//>`;

/** Returns the title and the message that say why a run, or its summary, is paused. */
export function describePause({ error, reason }) {
  if (!error) return { title: "Paused on request", message: reason };
  const message = reason ? `${error.message}\nAlso paused on request: ${reason}` : error.message;
  const typeSuffix = error.type === "failed" ? "" : `: ${error.type}`;
  return { title: `Paused because ${error.node || "the run"} failed${typeSuffix}`, message };
}

/** The server's account of the work that is kept, and of the commands that continue the run. */
export function Advice({ record }) {
  if (!record.advice) return null;
  const [keptWork, ...commands] = record.advice.split("\n");
  return html`<p>${keptWork}</p>
    <${Fold} title="From a terminal"><div class="mono muted">${commands.join("\n")}</div><//>`;
}

function PauseNotice({ record, onSelect }) {
  const { title, message } = describePause(record);
  const path = record.error?.node;
  const action = path && html`<${ShowButton} path=${path} onSelect=${onSelect} />`;
  return html`<${Notice} status="paused" title=${title} action=${action}>${message}<${Advice} record=${record} /><//>`;
}

export function PausedTurnNotice({ record }) {
  const { title, message } = describePause(record);
  const action = html`<${Button} kind="small" href=${href(["runs", record.id])}>Open to resume<//>`;
  return html`<${Notice} status="paused" title=${title} action=${action}>${message}<//>`;
}

/** Returns one line about the steps that wait to retry, or undefined if there are none. */
export function describeRetryWaits(feed) {
  const waits = feed.retryWaits.listActive(feed.steps);
  if (!waits.length) return undefined;
  const subject = waits.length === 1 ? waits[0].path : plural(waits.length, "step");
  return `Waiting to retry ${subject}: ${[...new Set(waits.map((wait) => wait.errorType))].join(", ")}`;
}

function RetryWaitNotice({ feed, onSelect }) {
  const waits = feed.retryWaits.listActive(feed.steps);
  if (!waits.length) return null;
  const next = waits.reduce((earliest, wait) => (wait.retryTime < earliest.retryTime ? wait : earliest));
  const remainingSeconds = Math.ceil(next.retryTime - Date.now() / 1000);
  const action = html`<${ShowButton} path=${next.path} onSelect=${onSelect} />`;
  // Without `aria-live="off"`, a screen reader would announce every second of the countdown.
  return html`<${Notice} status="waiting" title=${describeRetryWaits(feed)} action=${action}>
    ${next.message}
    <div class="muted" aria-live="off">
      ${remainingSeconds > 0 ? `Next attempt in ${formatWholeSeconds(remainingSeconds)}.` : "An attempt is in progress."}
    </div>
  <//>`;
}

const formatWholeSeconds = (seconds) => (seconds < 60 ? `${seconds} s` : duration(seconds));

/** One notice for each top-level map that completed although some of its items failed. */
function ToleratedFailureNotices({ record, onSelect }) {
  const maps = Object.entries(record.nodes).filter(
    ([, { type, status, output }]) => type === "map" && status === "completed" && output?.failures?.length > 0,
  );
  return maps.map(([path, { output }]) => {
    const title = `${path}: ${count(output.failures.length)} of ${plural(output.results.length, "item")} failed`;
    const action = html`<${ShowButton} path=${path} onSelect=${onSelect} />`;
    return html`<${Notice} key=${path} status="waiting" title=${title} action=${action} />`;
  });
}

export function RecoveryNotices({ feed, onSelect }) {
  const { record } = feed;
  return html`${record.status === "paused" && html`<${PauseNotice} record=${record} onSelect=${onSelect} />`}
    ${record.status === "running" && html`<${RetryWaitNotice} feed=${feed} onSelect=${onSelect} />`}
    <${ToleratedFailureNotices} record=${record} onSelect=${onSelect} />`;
}

/** Says where the outputs of `step` came from, if it was skipped or if it tolerated failed items. */
export function StepOutcomeNotice({ step }) {
  if (isSkippedAfterFailure(step)) {
    return html`<${Notice} status="skipped" title="Skipped after it failed">
      A person supplied its outputs, and the steps that depend on it use them.
    <//>`;
  }
  const failedCount = countFailedItems(step);
  if (step.status !== "completed" || !failedCount) return null;
  return html`<${Notice} status="waiting" title="${plural(failedCount, "item")} failed, within max_failures">
    Each is null in <code>results</code>, and has its error in <code>failures</code>.
  <//>`;
}
