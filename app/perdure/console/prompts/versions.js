// A prompt's saved versions: compare any two, or restore one.
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { html, useState } from "../lib/ui.js";
import { Button, Fold, Section, Select, Time } from "../parts/basics.js";
import { Dialog } from "../parts/overlays.js";
import { Value } from "../parts/value.js";
import { Difference } from "./difference.js";

function Compare({ prompt, versions, onClose }) {
  const older = versions.findLast(({ number }) => number !== prompt.version) ?? versions[0];
  const [before, setBefore] = useState(String(older.number));
  const [after, setAfter] = useState("");
  const options = [["", "The flow's present text"], ...versions.map(({ number }) => [String(number), `Version ${number}`])];
  const textOf = (chosen) => (chosen ? versions.find(({ number }) => number === Number(chosen)).text : (prompt.text ?? ""));
  return html`<${Dialog} wide title="Compare ${prompt.name}" onClose=${onClose}>
    <div class="stack">
      <div class="actions">
        <${Select} label="From" options=${options} value=${before} onChange=${setBefore} />
        <span class="muted">to</span>
        <${Select} label="To" options=${options} value=${after} onChange=${setAfter} />
      </div>
      <${Difference} before=${textOf(before)} after=${textOf(after)} />
      <div class="actions end"><${Button} onClick=${onClose}>Close<//></div>
    </div>
  <//>`;
}

export function Versions({ at, prompt, versions, onChange }) {
  const [dialog, setDialog] = useState({});
  const close = () => setDialog({});
  const restore = () => api.post([...at, "restore"], { version: dialog.restore.number }).then(onChange);
  if (!versions.length) return html`<${Section} title="Versions"><p class="muted">None is saved yet.</p><//>`;
  return html`<${Section} title="Versions" actions=${html`<${Button} kind="small" onClick=${() => setDialog({ compare: true })}>Compare<//>`}>
    ${versions.toReversed().map(
      (version) => html`<div class="version" key=${version.number}>
        <${Fold} title=${html`<span class="tag">v${version.number}</span><span class="grow">${version.description}${version.actor && html`<bdi class="author">${version.actor}</bdi>`}</span><${Time} value=${version.created} />`}><${Value} value=${version.text} /><//>
        ${version.number === prompt.version
          ? html`<span class="status" data-status="completed">In use</span>`
          : html`<${Button} requiredRole="editor" kind="small" label="Restore version ${version.number}" onClick=${() => setDialog({ restore: version })}>Restore<//>`}
      </div>`,
    )}
    ${dialog.compare && html`<${Compare} prompt=${prompt} versions=${versions} onClose=${close} />`}
    ${dialog.restore && html`<${Ask} wide title="Restore version ${dialog.restore.number}?" verb="Restore" act=${restore} onClose=${close}>
      <p>It is written into the flow. The present text is kept as a version.</p>
      <${Difference} before=${prompt.text ?? ""} after=${dialog.restore.text} />
    <//>`}
  <//>`;
}
