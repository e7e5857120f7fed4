// One delivery of a webhook: its outcome, its request as text, and the button that replays it.
import { Ask } from "../forms/dialog.js";
import { api, newId } from "../lib/api.js";
import { count } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { toText } from "../lib/json.js";
import { go, href } from "../lib/router.js";
import { html, useMemo, useState } from "../lib/ui.js";
import { Button, CopyButton, Facts, Loaded, Notice, Page, Section, Status, Time } from "../parts/basics.js";
import { DeliveryLink, RunLink, TriggerLink } from "../parts/links.js";
import { Unseen } from "../parts/requests.js";
import { Text } from "../parts/text.js";

const TRAIL = [["Triggers", href(["triggers"], { tab: "webhooks" })]];
const POLL_INTERVAL_MILLISECONDS = 1000;
const REPLAYABLE_STATUSES = ["started", "filtered", "invalid", "held"];

function ReplayDialog({ delivery, onClose }) {
  const idempotencyKey = useMemo(newId, []);
  async function replayDelivery() {
    const replay = await api.post(["deliveries", delivery.id, "replay"], {}, { "idempotency-key": idempotencyKey });
    go(["deliveries", replay.id]);
  }
  return html`<${Ask} title="Replay this delivery?" verb="Replay" act=${replayDelivery} onClose=${onClose}>
    <p>The flow's present <code>when</code> and <code>inputs</code> are applied to the stored request, as a new delivery.</p>
    ${(delivery.run || delivery.replayed_by || delivery.status === "held") &&
    html`<${Notice} status="waiting">This event may already have had a run. A replay starts another, with its side effects.<//>`}
  <//>`;
}

function RequestText({ title, text }) {
  const copyButton = html`<${CopyButton} value=${text} label="Copy the ${title.toLowerCase()}" />`;
  return html`<${Section} title=${title} actions=${copyButton}><div class="prose mono"><${Text} text=${text} /></div><//>`;
}

const formatFields = (fields) => Object.entries(fields).map(([name, value]) => `${name}: ${toText(value)}`).join("\n");

function DeliveryDetails({ delivery }) {
  const { flow, trigger, status, reason, run, event_id: eventId, duplicate_count: duplicateCount } = delivery;
  const facts = {
    Webhook: html`<${TriggerLink} flow=${flow} name=${trigger}>${flow} / ${trigger}<//>`,
    Received: html`<${Time} value=${delivery.received} />`,
    "Event id": eventId && html`<bdi class="mono">${eventId}</bdi>`,
    Run: run && html`<${RunLink} id=${run} />`,
    Duplicates: duplicateCount > 0 && html`${count(duplicateCount)}, the last <${Time} value=${delivery.last_received} />`,
    "Replay of": delivery.replay_of && html`<${DeliveryLink} id=${delivery.replay_of} />`,
    "Replayed as": delivery.replayed_by && html`<${DeliveryLink} id=${delivery.replayed_by} />`,
  };
  const texts = { Body: delivery.body, Headers: formatFields(delivery.headers), Query: formatFields(delivery.query) };
  return html`${reason && html`<${Notice} status=${status}>${reason}<//>`}
    <${Unseen} value=${texts} subject="The request contains" />
    <div class="panel"><div class="panel-body">
      <${Facts} facts=${facts} />
      ${Object.entries(texts).map(([title, text]) => text && html`<${RequestText} key=${title} title=${title} text=${text} />`)}
      ${!delivery.body && html`<p class="muted">${delivery.body === null ? "Its request was not stored." : "Its body is empty."}</p>`}
    </div></div>`;
}

export function DeliveryPage({ id }) {
  const getInterval = (delivery) => delivery?.status === "pending" && POLL_INTERVAL_MILLISECONDS;
  const loaded = useLoad((signal) => api.get(["deliveries", id], {}, signal), [id], { every: getInterval });
  const [isReplayOpen, setReplayOpen] = useState(false);
  const delivery = loaded.data;
  const status = delivery && html`<span role="status" aria-label="Outcome"><${Status} status=${delivery.status} /></span>`;
  const replayButton = html`<${Button} requiredRole="operator" icon="rotate-ccw" onClick=${() => setReplayOpen(true)}>Replay<//>`;
  return html`<${Page} title=${id} trail=${TRAIL} beside=${status} actions=${REPLAYABLE_STATUSES.includes(delivery?.status) && replayButton}>
    <${Loaded} from=${loaded}>${() => html`<${DeliveryDetails} delivery=${delivery} />`}<//>
    ${isReplayOpen && html`<${ReplayDialog} delivery=${delivery} onClose=${() => setReplayOpen(false)} />`}
  <//>`;
}
