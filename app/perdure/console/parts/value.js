// Any JSON value, as a tree that builds only the parts in view.
import { count, plural } from "../lib/format.js";
import { isFile, isNumber, isObject, isText } from "../lib/json.js";
import { html, useState } from "../lib/ui.js";
import { Button, CopyButton, Icon, Section } from "./basics.js";
import { StoredFile } from "./file.js";
import { Text } from "./text.js";

const PAGE = 100;

const entriesOf = (value) => (Array.isArray(value) || isObject(value) ? Object.entries(value) : []);

function Leaf({ value }) {
  if (isFile(value)) return html`<${StoredFile} file=${value} preview=${false} />`;
  if (isText(value) && value) return html`<div class="json-text"><${Text} text=${value} /></div>`;
  return html`<span class=${isNumber(value) ? "json-number" : "json-word"}>${JSON.stringify(value)}</span>`;
}

/** `room` is how many rows this entry may open by itself. */
function Entry({ name, value, room }) {
  const length = isFile(value) ? 0 : Array.isArray(value) ? value.length : entriesOf(value).length;
  const [open, setOpen] = useState(length <= room);
  if (!length) return html`<div class="json-row"><span class="json-key">${name}</span><${Leaf} value=${value} /></div>`;
  return html`<div>
    <button type="button" class="json-toggle" aria-expanded=${open} onClick=${() => setOpen(!open)}>
      <${Icon} name="chevron-right" /><span class="json-key">${name}</span>
      <span class="muted">${plural(length, Array.isArray(value) ? "item" : "field")}</span>
    </button>
    ${open && html`<div class="json-inner"><${Entries} value=${value} room=${room} /></div>`}
  </div>`;
}

function Entries({ value, room }) {
  const [most, setMost] = useState(PAGE);
  const entries = entriesOf(value);
  return html`${entries
    .slice(0, most)
    .map(([name, each]) => html`<${Entry} key=${name} name=${name} value=${each} room=${room / entries.length - 1} />`)}
  ${entries.length > most &&
  html`<div class="more">
    <span>${count(most)} of ${count(entries.length)}</span>
    <${Button} kind="small" onClick=${() => setMost(most + 5 * PAGE)}>Show more<//>
  </div>`}`;
}

export const Json = ({ value }) =>
  html`<div class="json">
    ${entriesOf(value).length ? html`<${Entries} value=${value} room=${300} />` : html`<${Leaf} value=${value} />`}
  </div>`;

/** A value in the form that suits it: files as files, text as text, and the rest as a tree. */
export function Value({ value, rich }) {
  const files = [value].flat();
  if (files.length > 0 && files.length <= 20 && files.every(isFile))
    return files.map((file) => html`<${StoredFile} file=${file} />`);
  if (isText(value) && value) return html`<div class="prose"><${Text} text=${value} rich=${rich} /></div>`;
  return html`<${Json} value=${value} />`;
}

/** A titled value. `rich` text is drawn as Markdown, and can be switched to the characters as they came. */
export function NamedValue({ name, value, rich }) {
  const [raw, setRaw] = useState(false);
  const actions = html`${rich &&
    isText(value) &&
    html`<${Button} kind="quiet small" icon="code" label="Show ${name} as plain text" aria-pressed=${raw} onClick=${() => setRaw(!raw)} />`}
    <${CopyButton} value=${value} label="Copy ${name}" />`;
  return html`<${Section} title=${name} actions=${actions}><${Value} value=${value} rich=${rich && !raw} /><//>`;
}

export function NamedValues({ values, isMarkdown, none }) {
  const entries = Object.entries(values);
  if (!entries.length) return html`<p class="muted">${none}</p>`;
  if (entries.length > 30) return html`<${NamedValue} name="All" value=${values} />`;
  return entries.map(([name, value]) => html`<${NamedValue} key=${name} name=${name} value=${value} rich=${isMarkdown?.(value)} />`);
}
