import { html, useEffect, useRef } from "../lib/ui.js";
import { Fold, Notice } from "../parts/basics.js";
import { fieldsOf } from "./draft.js";
import { Group } from "./fields.js";

/**
 * The fields of `form` (its `schema` and `initial` value), then `children`. Ctrl+Enter submits.
 * The fields that `form.more` names are folded away. `readOnly` disables the fields, and `locked` also `children`.
 * Each of an error's `fields` is shown at its control, once `prefix` is taken off its name.
 */
export function Form({ form, draft, onChange, onSubmit, error, prefix = "", locked, readOnly, children }) {
  const ref = useRef();
  useEffect(() => {
    if (!error) return;
    ref.current.querySelector("[role=alert]")?.scrollIntoView({ block: "nearest" });
    ref.current.querySelector("[aria-invalid=true]")?.focus();
  }, [error]);
  const fields = fieldsOf(form.schema, form.initial);
  const more = fields.filter(({ name }) => form.more?.includes(name));
  const faults = (error?.fields ?? []).map(({ field, message }) => ({
    field: field.startsWith(prefix) ? field.slice(prefix.length) : field,
    message,
  }));
  const among = (some) => ({ field }) => some.some(({ name }) => field === name || field.startsWith(`${name}.`));
  const group = (some) => html`<${Group} ...${form} fields=${some} draft=${draft} onChange=${onChange} faults=${faults} />`;
  const hidesFault = faults.some(among(more));
  function submit(event) {
    event.preventDefault();
    onSubmit();
  }
  function press(event) {
    if (event.key !== "Enter") return;
    if (event.ctrlKey || event.metaKey) submit(event);
    // Enter in one field must not approve a call or start a run whose other fields are still unread.
    else if (event.target.matches("input:not([type=file])")) event.preventDefault();
  }
  return html`<form ref=${ref} class="stack" novalidate onSubmit=${submit} onKeyDown=${press}>
    <fieldset class="contents" disabled=${locked}>
      <fieldset class="contents" disabled=${readOnly}>${group(fields.filter((field) => !more.includes(field)))}</fieldset>
      ${more.length > 0 && html`<${Fold} title="More options" open=${hidesFault}><div class="stack">${group(more)}</div><//>`}
      ${error && !(faults.length && faults.every(among(fields))) && html`<${Notice}>${error.message}<//>`} ${children}
    </fieldset>
  </form>`;
}
