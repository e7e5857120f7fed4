// Selects that filter a listing through the URL's query, so that a filtered page can be shared.
import { capital } from "../lib/format.js";
import { setQuery } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Select } from "./basics.js";

/** `value` is listed even if it is not in `values`, such as a flow that is no longer served. */
export function QueryFilter({ name, label, anyLabel, value, values, formatValue = (text) => text }) {
  const options = [...new Set([...values, value].filter(Boolean))].map((each) => [each, formatValue(each)]);
  return html`<${Select} label=${label} value=${value} options=${[["", anyLabel], ...options]} onChange=${(next) => setQuery({ [name]: next })} />`;
}

export const FlowFilter = (props) => html`<${QueryFilter} name="flow" label="Flow" anyLabel="All flows" ...${props} />`;

export const OutcomeFilter = (props) =>
  html`<${QueryFilter} name="status" label="Outcome" anyLabel="Any outcome" formatValue=${capital} ...${props} />`;
