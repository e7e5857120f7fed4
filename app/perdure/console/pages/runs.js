import { api } from "../lib/api.js";
import { capital, cost, count, elapsed } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { go, href, setQuery } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Empty, Loaded, Page, Select, Status, Time } from "../parts/basics.js";
import { TriggerLink } from "../parts/links.js";
import { Table, usePages } from "../parts/table.js";
import { getPauseCause } from "../recovery/paused-work.js";
import { RetryProgress } from "../recovery/retry-progress.js";
import { RetryButton } from "../recovery/retry-runs.js";
import { RecoveryFilters } from "../recovery/run-filters.js";

const STATUSES = ["running", "waiting", "paused", "interrupted", "completed", "failed", "cancelled"];
const COLUMNS = [
  ["Run", (run) => html`<a class="row-link mono" href=${href(["runs", run.id])}>${run.id}</a>`, "ids"],
  ["Status", (run) => html`<${Status} status=${run.status} />`],
  ["Flow", (run) => html`<strong>${run.flow}</strong> <${TriggerLink} class="tag" title="The trigger that started it" flow=${run.flow} name=${run.trigger} />`, "names"],
  ["Error", (run) => (run.status === "paused" ? getPauseCause(run) : run.status === "failed" && run.error?.message), "wide"],
  ["Started", (run) => html`<${Time} value=${run.created} />`],
  ["Duration", (run) => elapsed(run.created, run.finished), "number"],
  ["Tokens", (run) => count(run.usage.total_tokens), "number"],
  ["Cost", (run) => cost(run.usage.cost), "number"],
];

function open(event) {
  event.preventDefault();
  const id = event.currentTarget.elements.run.value.trim();
  if (id) go(["runs", id]);
}

export function RunsPage({ query: { flow, status, thread, batch, since, error } }) {
  const filter = { flow, status, thread, batch, since, error };
  const { cursor, controls } = usePages(filter);
  const page = useLoad((signal) => api.get(["runs"], { ...filter, before: cursor }, signal), [filter, cursor], { every: 3000 });
  const flows = useLoad((signal) => api.get(["flows"], {}, signal), []).data ?? [];
  const names = [...new Set([...flows.map(({ name }) => name), flow].filter(Boolean))];
  const filtered = Object.values(filter).some(Boolean);
  const none = filtered
    ? html`<${Empty} icon="search" title="No run matches" />`
    : html`<${Empty} icon="activity" title="No runs yet">Start one from <a href=${href(["flows"])}>a flow</a>.<//>`;
  return html`<${Page} title="Runs" actions=${html`<${RetryButton} filter=${filter} />`}>
    <div class="actions">
      <${Select} label="Flow" value=${flow} options=${[["", "All flows"], ...names.map((name) => [name, name])]} onChange=${(flow) => setQuery({ flow })} />
      <${Select} label="Status" value=${status} options=${[["", "Any status"], ...STATUSES.map((each) => [each, capital(each)])]} onChange=${(status) => setQuery({ status })} />
      <${RecoveryFilters} since=${since} error=${error} runs=${page.data?.runs} />
      ${Object.entries({ thread, batch }).map(([name, value]) => value && html`<${Button} icon="x" onClick=${() => setQuery({ [name]: null })}>${capital(name)} ${value}<//>`)}
      <span class="grow" />
      <form onSubmit=${open}><input type="search" name="run" aria-label="Open a run by its id" placeholder="Open a run by its id" /></form>
    </div>
    <${RetryProgress} />
    <${Loaded} from=${page}>
      ${({ runs, next }) => html`${runs.length ? html`<${Table} label="Runs" columns=${COLUMNS} rows=${runs} />` : none}${controls(next)}`}
    <//>
  <//>`;
}
