import { Ask } from "../forms/dialog.js";
import { api, newId } from "../lib/api.js";
import { cost, count } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { go, href } from "../lib/router.js";
import { html, useMemo, useState } from "../lib/ui.js";
import { Button, Empty, Loaded, Page, Status, Time } from "../parts/basics.js";
import { BUDGET_FIELDS } from "../parts/budget.js";
import { Table } from "../parts/table.js";
import { ERROR_POLICY_FIELD } from "../recovery/error-policy.js";

export const ROW_STATUSES = ["completed", "failed", "cancelled", "paused", "waiting", "running"];
export const finishedRows = (batch) => batch.completed + batch.failed + batch.cancelled;

export const Progress = ({ batch }) =>
  html`<div class="progress" role="progressbar" aria-label="Finished rows" aria-valuemax=${batch.rows} aria-valuenow=${finishedRows(batch)}>
    ${ROW_STATUSES.map((status) => batch[status] > 0 && html`<span data-status=${status} style=${{ width: `${(100 * batch[status]) / batch.rows}%` }} />`)}
  </div>`;

const COLUMNS = [
  ["Batch", (batch) => html`<a class="row-link mono" href=${href(["batches", batch.id])}>${batch.id}</a>`],
  ["Status", (batch) => html`<${Status} status=${batch.status} />`],
  ["Flow", (batch) => html`<strong>${batch.flow}</strong>`],
  ["Progress", (batch) => html`<${Progress} batch=${batch} />`, "wide"],
  ["Rows", (batch) => `${count(finishedRows(batch))} of ${count(batch.rows)}`, "number"],
  ["Failed", (batch) => count(batch.failed), "number"],
  ["Cost", (batch) => cost(batch.usage.cost), "number"],
  ["Started", (batch) => html`<${Time} value=${batch.created} />`],
];

/** Returns the request field for a table. An upload is stored, so a table that may hold secrets goes in the body. */
async function buildTableField(flow, file) {
  if (!flow || !file) return {};
  const { inputs } = await api.get(["flows", flow]);
  if (!Object.values(inputs ?? {}).some((schema) => schema.secret)) return { table: await api.upload(file) };
  return { inline_table: { name: file.name, base64: new Uint8Array(await file.arrayBuffer()).toBase64() } };
}

export function NewBatch({ flows, onClose }) {
  const id = useMemo(newId, []);
  const properties = {
    flow: { title: "Flow", enum: flows },
    table: { type: "file", skipsUpload: true, title: "Table", description: "CSV, TSV, JSONL or xlsx, with a column for each input." },
    limit: { type: "integer", title: "Only the first rows", description: "A trial shows what the whole table would cost." },
    concurrency: { type: "integer", title: "Rows at once" },
    on_error: ERROR_POLICY_FIELD,
    ...BUDGET_FIELDS,
    sheet: { type: "string", title: "Sheet", default: null },
    decimal: { title: "Decimal mark", enum: [".", ","] },
  };
  const more = ["concurrency", "on_error", ...Object.keys(BUDGET_FIELDS), "sheet", "decimal"];
  const form = { schema: { properties, required: ["flow", "table"] }, more, initial: flows.length === 1 ? { flow: flows[0] } : {} };
  async function act({ table, ...value }) {
    const batch = await api.post(["batches"], { ...value, ...(await buildTableField(value.flow, table)), id });
    go(["batches", batch.id]);
  }
  return html`<${Ask} title="Run a flow on every row" form=${form} verb="Start batch" act=${act} onClose=${onClose} />`;
}

export function BatchesPage() {
  const batches = useLoad((signal) => api.get(["batches"], {}, signal), [], { every: 3000 });
  const flows = useLoad((signal) => api.get(["flows"], {}, signal), []).data;
  const [starting, setStarting] = useState(false);
  const actions = flows && html`<${Button} requiredRole="operator" kind="primary" icon="plus" onClick=${() => setStarting(true)}>New batch<//>`;
  return html`<${Page} title="Batches" actions=${actions}>
    <${Loaded} from=${batches}>
      ${(rows) => rows.length ? html`<${Table} label="Batches" columns=${COLUMNS} rows=${rows} />` : html`<${Empty} icon="table" title="No batches yet">A batch runs a flow once for each row of a table.<//>`}
    <//>
    ${starting && html`<${NewBatch} flows=${flows.filter(({ faults }) => !faults.length).map(({ name }) => name)} onClose=${() => setStarting(false)} />`}
  <//>`;
}
