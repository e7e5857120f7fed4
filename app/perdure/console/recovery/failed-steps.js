// The failed steps of a paused run.
import { clip, count } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Button, Status } from "../parts/basics.js";

const PAGE_SIZE = 25;
const MAX_MESSAGE_LENGTH = 400;

export const SkipButton = ({ path, onSkip, kind = "small" }) =>
  html`<${Button} requiredRole="operator" kind=${kind} icon="skip-forward" label="Skip ${path}" onClick=${() => onSkip(path)}>Skip<//>`;

function FailedStep({ path, step, onSelect, onSkip }) {
  const error = step?.error;
  return html`<li>
    <div class="actions">
      <button type="button" class="link grow" onClick=${() => onSelect(path)}>${path}</button>
      ${step?.status === "uncertain" && html`<${Status} status="uncertain" />`}
      <${SkipButton} path=${path} onSkip=${onSkip} />
    </div>
    ${error && html`<p class="plain"><span class="fault">${error.type}:</span> ${clip(error.message, MAX_MESSAGE_LENGTH)}</p>`}
  </li>`;
}

export function FailedSteps({ feed, onSelect, onSkip }) {
  const [limit, setLimit] = useState(PAGE_SIZE);
  const paths = feed.record.failed_steps;
  const renderStep = (path) =>
    html`<${FailedStep} key=${path} path=${path} step=${feed.steps.get(path)} onSelect=${onSelect} onSkip=${onSkip} />`;
  return html`<ul class="failed-steps" aria-label="Failed steps">${paths.slice(0, limit).map(renderStep)}</ul>
    ${paths.length > limit &&
    html`<${Button} onClick=${() => setLimit(limit + PAGE_SIZE)}>Show more of the other ${count(paths.length - limit)}<//>`}`;
}
