// The runs and batches of a retry, as a table.
import { clip, count } from "../lib/format.js";
import { href } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Button } from "../parts/basics.js";
import { Table } from "../parts/table.js";

const PAGE_SIZE = 50;
const MAX_DETAIL_LENGTH = 200;

function renderLink({ kind, id, rerun }) {
  return html`<a class="mono" href=${href([kind === "batch" ? "batches" : "runs", rerun ?? id])}>${id}</a>`;
}

function describeItem({ message, error }) {
  return clip(message ?? (error ? `${error.type}: ${error.message}` : ""), MAX_DETAIL_LENGTH);
}

/** `column` is the `[heading, cell]` that follows the flow's name. */
export function RetryItems({ items, column }) {
  const [limit, setLimit] = useState(PAGE_SIZE);
  const columns = [["Run", renderLink, "ids"], ["Flow", (item) => item.flow], column, ["Detail", describeItem, "wraps"]];
  return html`<div class="stack retry-items">
    <${Table} label="Runs of the retry" columns=${columns} rows=${items.slice(0, limit)} keyOf=${({ kind, id }) => `${kind} ${id}`} />
    ${items.length > limit &&
    html`<${Button} onClick=${() => setLimit(limit + PAGE_SIZE)}>Show more of the other ${count(items.length - limit)}<//>`}
  </div>`;
}
