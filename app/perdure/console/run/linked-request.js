// The request that a notification links to. Opening the link only reads: an answer needs a click.
import { ActionDetails, Actor } from "../access/actions.js";
import { api } from "../lib/api.js";
import { useLoad } from "../lib/hooks.js";
import { html } from "../lib/ui.js";
import { Button, Loaded, Notice, Spinner, Time } from "../parts/basics.js";
import { Requests } from "../parts/requests.js";

const CLOSED_NOTICES = {
  approved: { status: "completed", title: "This request was approved" },
  signalled: { status: "completed", title: "This wait has received its event" },
  rejected: { status: "cancelled", title: "This request was rejected" },
  expired: { status: "cancelled", title: "This request has expired", message: "Nobody answered it before its deadline." },
  withdrawn: { status: "cancelled", title: "This request was withdrawn", message: "Its step or its run ended before anybody answered it." },
};

function ClosedRequest({ record, request: { id, node, outcome } }) {
  const action = record.actions.find(({ kind, target, details }) => details.request === id || (kind === "signal" && target === node));
  const { status, title, message } = CLOSED_NOTICES[action?.kind === "signal" ? "signalled" : outcome];
  const answer = action && html`By <${Actor} actor=${action.actor} />, <${Time} value=${action.created} /><${ActionDetails} details=${action.details} />`;
  return html`<${Notice} status=${status} title=${title}>
    ${message ?? answer}<div class="plain"><span class="muted">step:</span> ${node}</div>
  <//>`;
}

export function LinkedRequest({ feed, id, onClose }) {
  const { record } = feed;
  const openRequest = record.requests.find((request) => request.id === id);
  const otherCount = record.requests.length - (openRequest ? 1 : 0);
  const version = `${Boolean(openRequest)} ${record.status}`;
  const loaded = useLoad((signal) => api.get(["runs", record.id, "requests", id], {}, signal), [record.id, id], { version });
  function renderRequest(request) {
    if (request.outcome !== "open") return html`<${ClosedRequest} record=${record} request=${request} />`;
    return openRequest ? html`<${Requests} requests=${[openRequest]} onAnswer=${feed.refresh} />` : html`<${Spinner} />`;
  }
  return html`<div class="panel-head">
      <h2 class="grow">Request</h2>
      <${Button} kind="quiet small" icon="x" label="Show the whole run" onClick=${onClose} />
    </div>
    <div class="panel-body linked-request" tabindex="0">
      <${Loaded} from=${loaded}>${renderRequest}<//>
      ${otherCount > 0 && html`<${Button} onClick=${onClose}>Show all open requests of this run<//>`}
    </div>`;
}
