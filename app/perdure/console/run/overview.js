// The run as a whole: what it asks, what it gave, what it was given and what it undid.
import { ActionList } from "../access/actions.js";
import { html, useState } from "../lib/ui.js";
import { Notice, Status, Tabs } from "../parts/basics.js";
import { Requests } from "../parts/requests.js";
import { NamedValues } from "../parts/value.js";
import { isWait } from "../parts/waits.js";
import { FailedSteps } from "../recovery/failed-steps.js";
import { useMarkdownTest } from "./feed.js";

const MOST_UNDOS = 200;

function Undos({ undos, onSelect }) {
  const failedFirst = undos.toSorted(([, a], [, b]) => Boolean(b.error) - Boolean(a.error));
  return html`${failedFirst.slice(0, MOST_UNDOS).map(
    ([path, undo]) =>
      html`<div class="stack">
        <div class="actions">
          <button type="button" class="link grow" onClick=${() => onSelect(`${path}~undo`)}>${path}</button>
          <${Status} status=${undo.status} />
        </div>
        ${undo.error && html`<${Notice}>${undo.error.message}<//>`}
      </div>`,
  )}
  ${undos.length > MOST_UNDOS && html`<p class="muted">The rest are in the timeline.</p>`}`;
}

export function Overview({ feed, onSelect, onSkip }) {
  const { requests, inputs, outputs, finished, actions, failed_steps: failedSteps } = feed.record;
  const undos = Object.entries(feed.record.undos);
  const isMarkdown = useMarkdownTest(feed.record);
  const [chosen, setTab] = useState();
  const tabs = [
    failedSteps.length > 0 && { id: "failed", name: "Failed steps", count: failedSteps.length },
    requests.length > 0 && { id: "requests", name: requests.every(isWait) ? "Waits" : "Requests", count: requests.length },
    { id: "outputs", name: "Outputs" },
    { id: "inputs", name: "Inputs" },
    undos.length > 0 && { id: "undos", name: "Undos", count: undos.length },
    actions.length > 0 && { id: "actions", name: "Actions", count: actions.length },
  ].filter(Boolean);
  const usual = failedSteps.length ? "failed" : requests.length ? "requests" : Object.keys(outputs).length ? "outputs" : undos.length ? "undos" : "inputs";
  const tab = tabs.some(({ id }) => id === chosen) ? chosen : usual;
  return html`<${Tabs} label="Run" tabs=${tabs} current=${tab} onChange=${setTab} />
    <div class="panel-body" role="tabpanel" aria-label=${tab} tabindex="0">
      ${tab === "failed" && html`<${FailedSteps} feed=${feed} onSelect=${onSelect} onSkip=${onSkip} />`}
      ${tab === "requests" && html`<${Requests} requests=${requests} onAnswer=${feed.refresh} />`}
      ${tab === "outputs" && html`<${NamedValues} values=${outputs} isMarkdown=${isMarkdown} none=${finished ? "It gave no outputs." : "They come when the run has finished."} />`}
      ${tab === "inputs" && html`<${NamedValues} values=${inputs} none="This flow takes no inputs." />`}
      ${tab === "undos" && html`<${Undos} undos=${undos} onSelect=${onSelect} />`}
      ${tab === "actions" && html`<${ActionList} actions=${actions} />`}
    </div>`;
}
