// The prompts of a flow's model nodes, and an editor for one of them.
import { Ask } from "../forms/dialog.js";
import { getDenialReason } from "../lib/access.js";
import { api } from "../lib/api.js";
import { useLoad } from "../lib/hooks.js";
import { setQuery } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Button, Empty, Loaded, Select } from "../parts/basics.js";
import { Difference } from "./difference.js";
import { Optimise } from "./optimise.js";
import { Templates } from "./templates.js";
import { Versions } from "./versions.js";

const DESCRIPTION_FORM = { schema: { properties: { description: { type: "string", title: "Description" } } }, initial: {} };
/** Edits that are not saved yet, which outlive a look at another node or page. */
const edits = new Map();
addEventListener("beforeunload", (event) => edits.size && event.preventDefault());

const nodeOf = (prompt) => prompt.name.slice(0, prompt.name.lastIndexOf("."));

function Editor({ flow, prompt, onChange }) {
  const at = ["prompts", "flows", flow, prompt.name];
  const key = at.join("/");
  const [dialog, setDialog] = useState();
  const [, draw] = useState();
  const versions = useLoad((signal) => api.get([...at, "versions"], {}, signal), [], { version: `${prompt.version} ${prompt.versions}` });
  const present = prompt.text ?? "";
  // `replacing` is the text that the edit began from, so that saving cannot undo a change made meanwhile.
  const { text = present, replacing = present } = edits.get(key) ?? {};
  const edited = edits.has(key);
  function edit(next) {
    if (next === present) edits.delete(key);
    else edits.set(key, { text: next, replacing });
    draw({});
  }
  async function save(described) {
    await (edited ? api.put(at, { ...described, text, replacing }) : api.post([...at, "versions"], described));
    edits.delete(key);
    onChange();
  }
  const close = () => setDialog(undefined);
  const state = edited ? "Edited" : prompt.version ? `Version ${prompt.version}` : prompt.text === null ? "The node has none" : "Not saved as a version";
  return html`<div class="field">
      <label for="prompt-text">Text<span class="hint" aria-hidden="true">${[state, prompt.file].filter(Boolean).join(" · ")}</span></label>
      <textarea id="prompt-text" class="mono prompt-text" rows="8" readonly=${Boolean(getDenialReason("editor"))} value=${text} onInput=${(event) => edit(event.currentTarget.value)} />
    </div>
    <div class="actions">
      <${Button} requiredRole="editor" kind="primary" icon="save" disabled=${!edited && (!present || prompt.version !== null)} onClick=${() => setDialog("save")}>Save<//>
      ${edited && html`<${Button} onClick=${() => edit(present)}>Discard<//>`}
      <span class="grow" />
      <${Button} requiredRole="editor" onClick=${() => setDialog("templates")}>Templates<//>
      <${Button} requiredRole="editor" icon="wand-sparkles" disabled=${edited || !present} onClick=${() => setDialog("optimise")}>Optimise<//>
    </div>
    <${Loaded} from=${versions}>${(all) => html`<${Versions} at=${at} prompt=${prompt} versions=${all} onChange=${onChange} />`}<//>
    ${dialog === "save" && html`<${Ask} wide=${edited} title="Save a version" form=${DESCRIPTION_FORM} verb="Save version" act=${save} onClose=${close}>
      ${edited && html`<p>The new text is written into the flow, and the next run uses it.</p><${Difference} before=${present} after=${text} />`}
    <//>`}
    ${dialog === "templates" && html`<${Templates} text=${text} onUse=${edit} onClose=${close} />`}
    ${dialog === "optimise" && html`<${Optimise} at=${at} onChange=${onChange} onClose=${close} />`}`;
}

export function Prompts({ flow, node }) {
  const prompts = useLoad((signal) => api.get(["prompts", "flows", flow], {}, signal), [flow], { every: 5000 });
  const [chosen, setChosen] = useState();
  function panel(all) {
    const ofNode = all.filter((each) => nodeOf(each) === node);
    const among = ofNode.length ? ofNode : all;
    const prompt = among.find(({ name }) => name === chosen) ?? among.find(({ text }) => text !== null) ?? among[0];
    if (!prompt) return html`<${Empty} icon="sparkles" title="This flow has no prompts of its own" />`;
    function choose(name) {
      setChosen(name);
      setQuery({ node: nodeOf({ name }) });
    }
    return html`<${Select} label="Prompt" value=${prompt.name} options=${all.map(({ name }) => [name, name])} onChange=${choose} />
      <${Editor} key=${prompt.name} flow=${flow} prompt=${prompt} onChange=${prompts.reload} />`;
  }
  return html`<${Loaded} from=${prompts}>${panel}<//>`;
}
