// The open requests of `wait` nodes. Another system normally sends their events, so they ask nothing of a person.
import { buildDataTerms } from "../forms/data-terms.js";
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { formatInterval } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { href } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Button, Facts, Icon, Problem, Section, Time } from "./basics.js";
import { toast } from "./overlays.js";
import { Table } from "./table.js";
import { Text } from "./text.js";

const POLL_INTERVAL_MILLISECONDS = 5000;
const MAX_LISTED_WAIT_COUNT = 25;

export const isWait = (request) => request.kind === "wait";

const renderDeadline = ({ expires }) => (expires ? html`<${Time} value=${expires} />` : "None");
const describeReminders = ({ reminder_interval: interval }) => (interval ? `Every ${formatInterval(interval)}` : "None");

function EventDialog({ wait, onSent, onClose }) {
  const { form, prefix, fields } = buildDataTerms(wait.schema ?? {}, "event");
  async function sendEvent(value) {
    await api.post(["runs", wait.run, "signal"], { node: wait.node, ...fields(value) });
    toast("The event was sent");
    onSent();
  }
  return html`<${Ask} title="Send an event to ${wait.node}" form=${form} prefix=${prefix} verb="Send the event" act=${sendEvent} onClose=${onClose}>
    <p>The run continues with this event. A wait takes only its first event, so a later callback changes nothing.</p>
  <//>`;
}

const EventButton = (props) => html`<${Button} requiredRole="operator" icon="send" ...${props}>Send an event<//>`;

export function WaitCard({ request: wait, onAnswer }) {
  const [isDialogOpen, setDialogOpen] = useState(false);
  const facts = { Since: html`<${Time} value=${wait.created} />`, Deadline: renderDeadline(wait), Reminders: describeReminders(wait) };
  return html`<article class="request" aria-label="Waiting for an event" data-type="wait">
    <header>
      <span class="tile" data-type="wait"><${Icon} name="hourglass" /></span>
      <div class="grow"><h2>Waiting for an event</h2><div class="muted">${wait.node}</div></div>
    </header>
    <div class="stack">
      ${wait.message && html`<div><${Text} text=${wait.message} /></div>`}
      <${Facts} facts=${facts} />
      <div class="actions end"><${EventButton} onClick=${() => setDialogOpen(true)} /></div>
    </div>
    ${isDialogOpen && html`<${EventDialog} wait=${wait} onSent=${onAnswer} onClose=${() => setDialogOpen(false)} />`}
  </article>`;
}

/** Polls the oldest open waits of all runs. One more than is listed is loaded, to detect that there are others. */
export function useOpenWaits() {
  const query = { waits: true, limit: MAX_LISTED_WAIT_COUNT + 1 };
  return useLoad((signal) => api.get(["requests"], query, signal), [], { every: POLL_INTERVAL_MILLISECONDS });
}

export function OpenWaits({ waits: { data: waits = [], error, reload } }) {
  const [selectedWait, setSelectedWait] = useState(null);
  const columns = [
    ["Run", ({ run, node }) => html`<a class="mono" href=${href(["runs", run], { node })}>${run}</a>`, "ids"],
    ["Step", ({ flow, node }) => html`<strong>${flow}</strong> · ${node}`, "names"],
    ["Since", ({ created }) => html`<${Time} value=${created} />`, "labelled"],
    ["Deadline", renderDeadline, "labelled"],
    ["Reminders", describeReminders, "labelled"],
    ["", (wait) => html`<${EventButton} kind="small" onClick=${() => setSelectedWait(wait)} />`],
  ];
  const link = html`<${Button} kind="quiet small" icon="arrow-right" href=${href(["runs"], { status: "waiting" })}>Show all in Runs<//>`;
  return html`<${Problem} error=${error} />
    ${waits.length > 0 &&
    html`<${Section} title="Waiting for events" actions=${waits.length > MAX_LISTED_WAIT_COUNT && link}>
      <${Table} label="Waiting for events" columns=${columns} rows=${waits.slice(0, MAX_LISTED_WAIT_COUNT)} keyOf=${({ run, id }) => `${run} ${id}`} />
    <//>`}
    ${selectedWait && html`<${EventDialog} wait=${selectedWait} onSent=${reload} onClose=${() => setSelectedWait(null)} />`}`;
}
