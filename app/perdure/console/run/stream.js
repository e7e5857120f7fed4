import { html } from "../lib/ui.js";
import { Fold, Notice } from "../parts/basics.js";
import { Text } from "../parts/text.js";

export const Thought = ({ text, live, open }) =>
  text && html`<${Fold} title="Thought" open=${open}><${Text} class="thought" text=${text} live=${live} /><//>`;

/** What a step has said so far. Text that begins as JSON is not drawn as Markdown. */
export function Stream({ step }) {
  const live = step.status === "running" && !step.turnEnded;
  return html`<div class="stack stream">
    ${step.retry && html`<${Notice} status="waiting" title="Trying again">${step.retry}<//>`}
    <${Thought} text=${step.thought} live=${live && !step.text} open />
    ${step.text && html`<div><${Text} text=${step.text} rich=${!/^\s*(\{|\[\s*["{[])/.test(step.text)} live=${live} /></div>`}
    ${step.tool_call && live && html`<div><${Text} class="mono muted" text=${step.tool_call} live /></div>`}
  </div>`;
}
