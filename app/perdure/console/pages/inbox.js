import { html, useRef } from "../lib/ui.js";
import { Empty, Loaded, Page } from "../parts/basics.js";
import { requestKey, Requests } from "../parts/requests.js";
import { OpenWaits, useOpenWaits } from "../parts/waits.js";
import { PausedWork } from "../recovery/paused-work.js";

/** An answered request stays in its place until the page is left, so that no other slides under the pointer. */
function Kept({ open, onAnswer, pausedWork }) {
  const seen = useRef(new Map()).current;
  for (const [key, request] of seen) seen.set(key, { ...request, gone: true });
  for (const request of open) seen.set(requestKey(request), request);
  if (!seen.size && (pausedWork.count || !pausedWork.isLoaded)) return null;
  if (!seen.size) return html`<${Empty} icon="inbox" title="Nothing is waiting for you">Approvals, other questions from runs, and paused runs and batches appear here.<//>`;
  return html`<div class="narrow"><${Requests} linked requests=${[...seen.values()]} onAnswer=${onAnswer} /></div>`;
}

export function InboxPage({ requests, pausedWork }) {
  const waits = useOpenWaits();
  return html`<${Page} title="Inbox"><${Loaded} from=${requests}>${(open) => html`<${Kept} open=${open} onAnswer=${requests.reload} pausedWork=${pausedWork} />`}<//><${PausedWork} pausedWork=${pausedWork} /><${OpenWaits} waits=${waits} /><//>`;
}
