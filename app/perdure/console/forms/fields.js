// Controls for a JSON Schema.
import { clip, size } from "../lib/format.js";
import { isText, toText } from "../lib/json.js";
import { classes, html, useId } from "../lib/ui.js";
import { Button, Icon, Select } from "../parts/basics.js";
import { EditedList, fieldsOf, getListItems, isSecret, kindOf, own, Typed } from "./draft.js";

function Writing({ kind, schema, initial, draft, onChange, shared }) {
  const write = kind === "json" ? (value) => JSON.stringify(value, null, 2) : toText;
  const text = draft instanceof Typed ? draft.text : draft === undefined || draft === null ? "" : write(draft);
  const example = schema.examples?.[0];
  const props = {
    ...shared,
    value: text,
    placeholder: example === undefined ? "" : write(example),
    onInput: (event) => onChange(new Typed(event.currentTarget.value)),
  };
  // A password field drops line breaks, which a pasted private key needs.
  function pasteLines(event) {
    const pasted = event.clipboardData.getData("text/plain");
    if (!pasted.trim().includes("\n")) return;
    event.preventDefault();
    onChange(new Typed(pasted));
  }
  // Browsers ignore `autocomplete="off"` on a password, and would fill in the saved token.
  if (isSecret(schema, initial)) return html`<input type="password" autocomplete="new-password" onPaste=${pasteLines} ...${props} />`;
  if (kind === "number") return html`<input type="text" inputmode="decimal" autocomplete="off" ...${props} />`;
  const rows = text.split("\n", 12).length;
  return html`<textarea class=${classes(kind === "json" && "mono")} rows=${rows} spellcheck=${kind === "text"} ...${props} />`;
}

function Choice({ schema, draft, onChange, shared }) {
  const values = schema.enum ?? [true, false];
  const at = values.findIndex((value) => JSON.stringify(value) === JSON.stringify(draft));
  const options = [["", "Not set"], ...values.map((value, index) => [String(index), toText(value)])];
  const choose = (index) => onChange(index === "" ? undefined : values[index]);
  return html`<${Select} ...${shared} options=${options} value=${at < 0 ? "" : String(at)} onChange=${choose} />`;
}

const Switch = ({ draft, onChange, shared }) =>
  html`<input type="checkbox" role="switch" ...${shared} checked=${draft === true} onChange=${(event) => onChange(event.currentTarget.checked)} />`;

export function FilePicker({ kind, draft, onChange, shared, accept }) {
  const files = [draft ?? []].flat();
  const keep = (kept) => onChange(kept.length ? (kind === "files" ? kept : kept.at(-1)) : undefined);
  function add({ currentTarget: input }) {
    keep([...files, ...input.files]);
    input.value = "";
  }
  return html`<div class="picker">
      <input type="file" ...${shared} accept=${accept} multiple=${kind === "files"} onChange=${add} />
      <${Icon} name="paperclip" />${kind === "files" ? "Choose files, or drop them here" : "Choose a file, or drop it here"}
    </div>
    ${files.map(
      (file) =>
        html`<div class="file file-line">
          <${Icon} name="file" /><span class="name">${file.name}</span><span class="muted">${size(file.size)}</span>
          <${Button} kind="quiet small" icon="x" label="Remove ${file.name}" onClick=${() => keep(files.filter((each) => each !== file))} />
        </div>`,
    )}`;
}

function List({ name, schema, draft, onChange, path, faults }) {
  const items = getListItems(draft);
  const setItems = (next) => onChange(new EditedList(next));
  const blank = kindOf(schema.items) === "text" ? "" : undefined;
  return html`${items.map(
      (item, at) =>
        html`<div class="list-item">
          <${Field} name="${name} ${at + 1}" schema=${schema.items} required initial=${item.initial} draft=${item.draft} path=${[...path, at]} faults=${faults} onChange=${(next) => setItems(items.with(at, { ...item, draft: next }))} />
          <${Button} kind="quiet" icon="x" label="Remove ${name} ${at + 1}" onClick=${() => setItems(items.toSpliced(at, 1))} />
        </div>`,
    )}
    <div><${Button} kind="small" icon="plus" label="Add to ${name}" onClick=${() => setItems([...items, { draft: blank }])}>Add<//></div>`;
}

export const Group = ({ schema, initial, draft, onChange, path = [], faults, fields = fieldsOf(schema, initial) }) =>
  fields.map(
    (field) =>
      html`<${Field} key=${field.name} ...${field} initial=${own(initial, field.name)} draft=${own(draft, field.name)} path=${[...path, field.name]} faults=${faults} onChange=${(next) => onChange({ ...draft, [field.name]: next })} />`,
  );

const CONTROLS = { choice: Choice, boolean: Switch, file: FilePicker, files: FilePicker, list: List, group: Group };

function Field(props) {
  const { name, schema, required, initial, draft, path, faults } = props;
  const id = useId();
  const kind = kindOf(schema, initial);
  const nested = kind === "list" || kind === "group";
  const here = path.join(".");
  const mine = faults.filter(({ field }) => field === here || (!nested && field.startsWith(`${here}.`)));
  const shared = { id, "aria-required": required, "aria-invalid": mine.length > 0, "aria-describedby": `${id}-notes` };
  // A switch has no way to say "not set".
  const Control = kind === "boolean" && !required && (initial ?? null) === null ? Choice : (CONTROLS[kind] ?? Writing);
  const fileDefault = kind === "file" && isText(schema.default) && `default: ${clip(schema.default, 40)}`;
  const hints = [kind === "json" && "JSON", draft === null && "null", isSecret(schema, initial) && "secret", fileDefault || (!required && initial === undefined && "optional")];
  const title = html`${schema.title ?? name}<span class="hint" aria-hidden="true">${hints.filter(Boolean).join(", ")}</span>`;
  const notes = html`<div id="${id}-notes" class="notes">
    ${mine.map(({ field, message }) => html`<p class="fault">${field !== here && `${field}: `}${message}</p>`)}
    ${schema.description && html`<p class="muted">${schema.description}</p>`}
  </div>`;
  const control = html`<${Control} ...${props} kind=${kind} shared=${shared} />`;
  if (nested) return html`<fieldset class="field"><legend>${title}</legend>${notes}${control}</fieldset>`;
  return html`<div class="field"><label for=${id}>${title}</label>${control}${notes}</div>`;
}
