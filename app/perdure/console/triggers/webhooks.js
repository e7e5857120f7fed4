// The webhook triggers with their URLs, and the table of deliveries.
import { clip, count } from "../lib/format.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { CopyButton, Empty, Facts, Section, Status, Time } from "../parts/basics.js";
import { OutcomeFilter } from "../parts/filters.js";
import { RunLink, TriggerLink } from "../parts/links.js";
import { createCursorLoader, PagedTable } from "../parts/paged-table.js";
import { Table } from "../parts/table.js";

const DELIVERY_STATUSES = ["started", "pending", "filtered", "invalid", "held", "rejected", "handshake"];
const MAX_REASON_LENGTH = 200;
const MAX_EVENT_ID_LENGTH = 40;

function WebhookUrl({ webhook }) {
  // The path is resolved relative to the console, so that it keeps a proxy's prefix.
  const url = webhook.url ?? new URL(`.${webhook.path}`, location.href).href;
  return html`<span class="with-copy"><span class="mono">${url}</span><${CopyButton} value=${url} label="Copy the URL of ${webhook.trigger}" /></span>`;
}

const WEBHOOK_COLUMNS = [
  ["Webhook", ({ flow, trigger }) => html`<${TriggerLink} flow=${flow} name=${trigger}>${flow} / <strong>${trigger}</strong><//>`, "names"],
  ["URL", (webhook) => html`<${WebhookUrl} webhook=${webhook} />`, "wraps"],
  ["Signature", ({ signature }) => signature, "labelled"],
  ["Pending", (webhook) => count(webhook.pending_count), "number"],
];

function renderOutcome(delivery) {
  return html`<${Status} status=${delivery.status} />
    ${delivery.duplicate_count > 0 && html` <span class="tag" title="Received ${count(delivery.duplicate_count + 1)} times">×${count(delivery.duplicate_count + 1)}</span>`}
    ${delivery.replay_of && html` <span class="tag">Replay</span>`}
    ${delivery.replayed_by && html` <span class="tag">Replayed</span>`}`;
}

const TRIGGER_COLUMN = ["Webhook", ({ flow, trigger }) => `${flow} / ${trigger}`, "names"];
const DELIVERY_COLUMNS = [
  ["Received", ({ id, received }) => html`<a class="row-link" href=${href(["deliveries", id])}><${Time} value=${received} /></a>`],
  ["Outcome", renderOutcome],
  TRIGGER_COLUMN,
  ["Event id", ({ event_id: eventId }) => eventId && html`<bdi class="mono">${clip(eventId, MAX_EVENT_ID_LENGTH)}</bdi>`, "names"],
  ["Run or reason", ({ run, reason }) => (run ? html`<${RunLink} id=${run} />` : reason && clip(reason, MAX_REASON_LENGTH)), "wraps fills"],
];

function Deliveries({ filter }) {
  const columns = DELIVERY_COLUMNS.filter((column) => column !== TRIGGER_COLUMN || !filter.trigger);
  const filters = html`<${OutcomeFilter} value=${filter.status} values=${DELIVERY_STATUSES} />`;
  const empty = html`<${Empty} icon="webhook" title=${filter.status ? "No delivery matches" : "No deliveries yet"} />`;
  return html`<${Section} title="Deliveries" actions=${filters}>
    <${PagedTable} label="Deliveries" columns=${columns} loadPage=${createCursorLoader("deliveries")} filter=${filter} empty=${empty} />
  <//>`;
}

/** Deliveries are listed even without `webhooks`, because those of a removed trigger are kept. */
export function WebhookOverview({ webhooks, query: { flow, status } }) {
  const table = html`<${Table} label="Webhooks" columns=${WEBHOOK_COLUMNS} rows=${webhooks} keyOf=${({ path }) => path} />`;
  const hint = html`<p class="muted">No webhooks. Give a flow a trigger with <code>webhook</code>, and its URL appears here.</p>`;
  return html`${webhooks.length ? table : hint}<${Deliveries} filter=${{ flow, status }} />`;
}

export function WebhookDetails({ webhook, flowLink, query: { status } }) {
  const facts = {
    Flow: flowLink,
    URL: html`<${WebhookUrl} webhook=${webhook} />`,
    Signature: webhook.signature,
    Pending: count(webhook.pending_count),
  };
  return html`<div class="panel"><div class="panel-body"><${Facts} facts=${facts} /></div></div>
    <${Deliveries} filter=${{ flow: webhook.flow, trigger: webhook.trigger, status }} />`;
}
