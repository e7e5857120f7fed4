// The notifications with their outcomes, and the dialog that sends a test to a flow's receivers.
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { capital, clip, plural } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Button, Empty, Notice, Status, Time } from "../parts/basics.js";
import { FlowFilter, OutcomeFilter } from "../parts/filters.js";
import { BatchLink, RunLink, TriggerLink } from "../parts/links.js";
import { toast } from "../parts/overlays.js";
import { createOffsetLoader, PagedTable } from "../parts/paged-table.js";

const STATUSES = ["delivered", "pending", "failed", "obsolete"];
const RETRYABLE_STATUSES = ["pending", "failed"];
const MAX_ERROR_LENGTH = 300;

function renderSubject({ event, flow, run, batch, trigger }) {
  const link = batch ? html`<${BatchLink} id=${batch} />` : run ? html`<${RunLink} id=${run} />` : html`<${TriggerLink} flow=${flow} name=${trigger} />`;
  return html`<strong>${flow}</strong> <span class="tag">${event}</span><div>${link}</div>`;
}

function renderDetail({ status, error, next_attempt: nextAttempt }) {
  if (status === "obsolete") return "Not sent, because it no longer applied.";
  if (status === "delivered") return null;
  return html`${error && clip(capital(error), MAX_ERROR_LENGTH)}
    ${nextAttempt && html`<div class="muted">Next attempt <${Time} value=${nextAttempt} /></div>`}`;
}

function createColumns(onRetry) {
  const renderRetryButton = (notification) =>
    RETRYABLE_STATUSES.includes(notification.status) &&
    html`<div><${Button} requiredRole="operator" kind="small" onClick=${() => onRetry(notification)}>Retry now<//></div>`;
  return [
    ["Created", ({ created }) => html`<${Time} value=${created} />`],
    ["Outcome", ({ status }) => html`<${Status} status=${status} />`],
    ["About", renderSubject, "ids"],
    ["Receiver", ({ receiver, attempts }) => html`<span class="mono">${receiver}</span><div class="muted">${plural(attempts, "attempt")}</div>`, "names"],
    ["Detail", (notification) => html`${renderDetail(notification)}${renderRetryButton(notification)}`, "wraps fills"],
  ];
}

function TestResults({ results }) {
  if (!results.length) return html`<${Notice} status="waiting">This flow has no receivers.<//>`;
  return results.map(({ receiver, delivered, error }) =>
    html`<${Notice} status=${delivered ? "completed" : "failed"} title="${receiver}: ${delivered ? "delivered" : "failed"}">${error}<//>`);
}

function TestDialog({ flow, flowNames, onClose }) {
  const [results, setResults] = useState(null);
  const initialFlow = flow ?? (flowNames.length === 1 ? flowNames[0] : undefined);
  const form = { schema: { properties: { flow: { title: "Flow", enum: flowNames } }, required: ["flow"] }, initial: { flow: initialFlow } };
  async function sendTest(body) {
    setResults(null);
    setResults(await api.post(["notifications", "test"], body));
  }
  return html`<${Ask} stays title="Send a test notification" form=${form} verb="Send" act=${sendTest} onClose=${onClose}>
    <p>Each receiver of the flow gets one message, which is not retried.</p>
    ${results && html`<${TestResults} results=${results} />`}
  <//>`;
}

export function Notifications({ query: { flow, status }, flowNames }) {
  const [isTestOpen, setTestOpen] = useState(false);
  const [version, setVersion] = useState();
  async function retryNotification({ id }) {
    await api.post(["notifications", id, "retry"]).catch((error) => toast(error.message));
    setVersion({});
  }
  const empty = flow || status
    ? html`<${Empty} icon="search" title="No notification matches" />`
    : html`<${Empty} icon="bell" title="No notifications yet">Add <code>notifications</code> to a flow or to <code>perdure.yaml</code>, to be told when a run fails, pauses or waits.<//>`;
  return html`<div class="actions">
      <${FlowFilter} value=${flow} values=${flowNames} />
      <${OutcomeFilter} value=${status} values=${STATUSES} />
      <span class="grow" />
      <${Button} requiredRole="operator" icon="send" onClick=${() => setTestOpen(true)}>Send a test<//>
    </div>
    <${PagedTable} label="Notifications" columns=${createColumns(retryNotification)} loadPage=${createOffsetLoader(["notifications"])} filter=${{ flow, status }} version=${version} empty=${empty} />
    ${isTestOpen && html`<${TestDialog} flow=${flow} flowNames=${flowNames} onClose=${() => setTestOpen(false)} />`}`;
}
