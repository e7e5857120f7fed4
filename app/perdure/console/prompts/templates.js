// Starting a prompt from a template, and keeping one as a template.
import { Ask } from "../forms/dialog.js";
import { getDenialReason } from "../lib/access.js";
import { api } from "../lib/api.js";
import { useAction, useLoad } from "../lib/hooks.js";
import { html, useState } from "../lib/ui.js";
import { Button, Loaded, Problem } from "../parts/basics.js";
import { Dialog, toast } from "../parts/overlays.js";
import { Value } from "../parts/value.js";

const TEMPLATES = ["prompts", "templates"];
const NAME_FORM = {
  schema: { properties: { name: { type: "string", title: "Name" }, description: { type: "string", title: "Description" } }, required: ["name"] },
  initial: {},
};

function Fill({ template: { name, text, blanks }, onUse, onClose }) {
  const properties = Object.fromEntries(blanks.map((blank) => [blank, { type: "string" }]));
  const act = async (values) => onUse((await api.post([...TEMPLATES, name, "fill"], { values })).text);
  return html`<${Ask} wide title="Fill in ${name}" form=${{ schema: { properties, required: blanks }, initial: {} }} prefix="values." verb="Put it in the editor" act=${act} onClose=${onClose}>
    <${Value} value=${text} />
    <p class="muted">A blank takes plain text, or a variable such as <code>{{ inputs.ticket }}</code>.</p>
  <//>`;
}

function SaveTemplate({ text, onClose }) {
  const act = (named) => api.post(TEMPLATES, { ...named, text }).then(() => toast("The template is saved"));
  return html`<${Ask} title="Save as a template" form=${NAME_FORM} verb="Save template" act=${act} onClose=${onClose}>
    <p>Whatever is written as <code>[[name]]</code> is asked for when the template is used.</p>
  <//>`;
}

export function Templates({ text, onUse, onClose }) {
  const templates = useLoad((signal) => api.get(TEMPLATES, {}, signal), []);
  const [step, setStep] = useState({});
  const denialReason = getDenialReason("editor", { allFlows: true });
  const remove = useAction((name) => api.delete([...TEMPLATES, name]).then(templates.reload));
  if (step.fill) return html`<${Fill} template=${step.fill} onUse=${onUse} onClose=${onClose} />`;
  if (step.save) return html`<${SaveTemplate} text=${text} onClose=${onClose} />`;
  const row = (template) => html`<div class="version" key=${template.name}>
    <div class="grow"><strong>${template.name}</strong><div class="muted">${template.description}</div></div>
    ${!template.builtin && (step.remove === template.name
      ? html`<${Button} kind="small danger" onClick=${() => remove.run(template.name)}>Delete for good<//>`
      : html`<${Button} denialReason=${denialReason} kind="quiet small" icon="trash" label="Delete ${template.name}" onClick=${() => setStep({ remove: template.name })} />`)}
    <${Button} kind="small" label="Use ${template.name}" onClick=${() => setStep({ fill: template })}>Use<//>
  </div>`;
  return html`<${Dialog} wide title="Templates" onClose=${onClose}>
    <div class="stack">
      <div><${Loaded} from=${templates}>${(all) => all.map(row)}<//></div>
      <${Problem} error=${remove.error} />
      <div class="actions end">
        ${text && html`<${Button} denialReason=${denialReason} icon="save" onClick=${() => setStep({ save: true })}>Save this prompt as a template<//>`}
        <${Button} onClick=${onClose}>Close<//>
      </div>
    </div>
  <//>`;
}
