import { ActionFold, renderLastActor } from "../access/actions.js";
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { capital, clip, cost, count, plural } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { isFile, toText } from "../lib/json.js";
import { href, setQuery } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Button, Facts, Loaded, Notice, Page, Status, Tabs, Time } from "../parts/basics.js";
import { saveBlob } from "../parts/file.js";
import { Table, usePages } from "../parts/table.js";
import { listPauseChoices } from "../recovery/batch-actions.js";
import { finishedRows, Progress, ROW_STATUSES } from "./batches.js";

const TRAIL = [["Batches", href(["batches"])]];
const FORMAT_FORM = {
  schema: { properties: { format: { title: "Format", enum: ["csv", "xlsx", "jsonl", "tsv"] } }, required: ["format"] },
  initial: { format: "csv" },
};

const brief = (values) =>
  Object.entries(values ?? {}).slice(0, 6).map(([name, value]) => html`<div><span class="muted">${name}</span> ${isFile(value) ? value.name : clip(toText(value), 160)}</div>`);

const COLUMNS = [
  ["Row", ({ row, run }) => (run ? html`<a class="row-link" href=${href(["runs", run])}>${row}</a>` : row), "number"],
  ["Status", ({ status }) => html`<${Status} status=${status} />`],
  ["Inputs", ({ inputs }) => brief(inputs), "wraps"],
  ["Result", ({ outputs, error }) => error ? html`<span class="fault">${[error.node, error.type].filter(Boolean).join(" · ")}</span><div>${clip(error.message, 400)}</div>` : brief(outputs), "wraps"],
];

const isUnderWay = (batch) => !["completed", "failed", "cancelled"].includes(batch?.status);

function Rows({ batch, status = "" }) {
  const { cursor, controls } = usePages(status);
  const version = ROW_STATUSES.map((each) => batch[each]).join();
  const load = (signal) => api.get(["batches", batch.id, "rows"], { status, after: cursor, limit: 50 }, signal);
  const page = useLoad(load, [status, cursor], { version });
  const tabs = [
    { id: "", name: "All rows", count: batch.rows },
    ...ROW_STATUSES.map((id) => (batch[id] > 0 || id === status) && { id, name: capital(id), count: batch[id] }),
  ];
  return html`<${Tabs} label="Rows" tabs=${tabs} current=${status} onChange=${(status) => setQuery({ status })} />
    <${Loaded} from=${page}>${({ rows, next }) => html`<${Table} label="Rows" columns=${COLUMNS} rows=${rows} keyOf=${({ row }) => row} />${controls(next)}`}<//>`;
}

function Summary({ batch }) {
  const facts = {
    Flow: html`<a href=${href(["flows", batch.flow])}>${batch.flow}</a>`,
    Finished: `${count(finishedRows(batch))} of ${count(batch.rows)}`,
    Started: html`<${Time} value=${batch.created} />`,
    "Paused by": batch.status === "paused" && batch.actions.at(-1)?.kind === "pause" && renderLastActor(batch, "pause"),
    "Cancelled by": batch.status === "cancelled" && renderLastActor(batch, "cancel"),
    "Rows at once": batch.concurrency,
    Tokens: count(batch.usage.total_tokens) + (batch.max_tokens ? ` of ${count(batch.max_tokens)}` : ""),
    Cost: cost(batch.usage.cost) + (batch.max_cost ? ` of ${cost(batch.max_cost)}` : ""),
    [`All ${count(batch.table_rows)} rows would use`]: batch.projected && `${count(batch.projected.total_tokens)} tokens, cost ${cost(batch.projected.cost)}`,
  };
  return html`<div class="panel"><div class="panel-body"><${Facts} facts=${facts} /><${Progress} batch=${batch} /><${ActionFold} withRuns actions=${batch.actions} /></div></div>`;
}

/** What can be done to the batch now, each with the dialog that asks first. */
function choices(batch) {
  const post = (action) => (body) => api.post(["batches", batch.id, action], body);
  const download = async ({ format = "csv" }) => saveBlob(await api.blob(["batches", batch.id, "results"], { format }), `${batch.id}.${format}`);
  const again = batch.failed + batch.cancelled;
  return [
    { name: "Download", icon: "download", title: "Download the results so far", form: FORMAT_FORM, act: download },
    ...listPauseChoices(batch, post),
    !isUnderWay(batch) && again > 0 && { name: "Retry", icon: "rotate-ccw", title: `Run ${plural(again, "failed or cancelled row")} again?`, act: post("retry") },
    isUnderWay(batch) && { name: "Cancel", verb: "Cancel the batch", icon: "square", kind: "danger", title: batch.paused ? "Stop and undo the paused rows and those under way?" : "Stop and undo the rows under way?", act: post("cancel") },
  ].filter(Boolean);
}

export function BatchPage({ id, query }) {
  const loaded = useLoad((signal) => api.get(["batches", id], {}, signal), [id], { every: (batch) => (isUnderWay(batch) ? 1000 : 5000) });
  const [asking, setAsking] = useState();
  const batch = loaded.data;
  const actions = batch && choices(batch).map((choice) => html`<${Button} key=${choice.name} requiredRole=${choice.name !== "Download" && "operator"} icon=${choice.icon} kind=${choice.kind} onClick=${() => setAsking(choice)}>${choice.name}<//>`);
  function close() {
    setAsking(undefined);
    loaded.reload();
  }
  return html`<${Page} title=${id} trail=${TRAIL} beside=${batch && html`<${Status} status=${batch.status} />`} actions=${actions}>
    <${Loaded} from=${loaded}>
      ${() => html`${batch.message && html`<${Notice} status="waiting" title="Paused">${batch.message}<//>`}
        <${Summary} batch=${batch} /><${Rows} batch=${batch} status=${query.status} />`}
    <//>
    ${asking && html`<${Ask} verb=${asking.name} ...${asking} onClose=${close} />`}
  <//>`;
}
