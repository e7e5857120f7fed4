// The paused runs and batches, which the inbox lists because only a person can continue them.
import { api } from "../lib/api.js";
import { count, plural } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Problem, Section, Time } from "../parts/basics.js";
import { Table } from "../parts/table.js";
import { describePause } from "./notices.js";

const POLL_INTERVAL_MILLISECONDS = 5000;
/** The inbox's badge shows "99+" from this count. */
const MAX_RUN_COUNT = 100;
const MAX_LISTED_RUN_COUNT = 10;
const MAX_BATCH_COUNT = 200;

const createColumns = (heading, section, describe) => [
  [heading, ({ id }) => html`<a class="row-link mono" href=${href([section, id])}>${id}</a>`, "ids"],
  ["Flow", ({ flow }) => html`<strong>${flow}</strong>`],
  ["Cause", describe, "wide"],
  ["Started", ({ created }) => html`<${Time} value=${created} />`],
];
const RUN_COLUMNS = createColumns("Run", "runs", getPauseCause);
const BATCH_COLUMNS = createColumns("Batch", "batches", (batch) => batch.message ?? plural(batch.paused, "paused row"));

/** Returns one line that says why `run` is paused. */
export function getPauseCause(run) {
  const { title, message } = describePause(run);
  return message || title;
}

async function loadPausedWork(signal) {
  const [{ runs }, unfinishedBatches] = await Promise.all([
    api.get(["runs"], { status: "paused", limit: MAX_RUN_COUNT }, signal),
    api.get(["batches"], { unfinished: true, limit: MAX_BATCH_COUNT }, signal),
  ]);
  return { runs, batches: unfinishedBatches.filter((batch) => batch.status === "paused" || batch.paused > 0) };
}

/** Polls for paused work, and reloads it when `version` changes. */
export function usePausedWork(version) {
  const { data, error, reload } = useLoad(loadPausedWork, [], { every: POLL_INTERVAL_MILLISECONDS, version });
  const { runs = [], batches = [] } = data ?? {};
  return { runs, batches, error, reload, count: runs.length + batches.length, isLoaded: Boolean(data) };
}

export function PausedWork({ pausedWork: { runs, batches, error } }) {
  const total = runs.length < MAX_RUN_COUNT ? count(runs.length) : `${MAX_RUN_COUNT} or more`;
  const label = runs.length > MAX_LISTED_RUN_COUNT ? `Show or retry all ${total}` : "Show in Runs";
  const link = html`<${Button} kind="quiet small" icon="arrow-right" href=${href(["runs"], { status: "paused" })}>${label}<//>`;
  return html`<${Problem} error=${error} />
    ${runs.length > 0 &&
    html`<${Section} title="Paused runs" actions=${link}>
      <${Table} label="Paused runs" columns=${RUN_COLUMNS} rows=${runs.slice(0, MAX_LISTED_RUN_COUNT)} />
    <//>`}
    ${batches.length > 0 &&
    html`<${Section} title="Paused batches"><${Table} label="Paused batches" columns=${BATCH_COLUMNS} rows=${batches} /><//>`}`;
}
