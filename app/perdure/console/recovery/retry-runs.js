// The button that retries the runs that match the runs page's filters, after a dry run.
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { plural } from "../lib/format.js";
import { useAction } from "../lib/hooks.js";
import { html, useState } from "../lib/ui.js";
import { Button, Facts, Notice } from "../parts/basics.js";
import { Dialog, toast } from "../parts/overlays.js";
import { RetryItems } from "./retry-items.js";
import { trackRetry } from "./retry-progress.js";

const RETRIED_STATUSES = ["paused", "failed"];
const ACTION_TITLES = { resume: "Resume", rerun: "Rerun", continue: "Continue", skip: "Leave unchanged" };
const ACTION_COLUMN = ["Action", (item) => ACTION_TITLES[item.action]];

function describeSelection({ flow, since, error, status }) {
  const conditions = [
    flow ? `of ${flow}` : "of every flow",
    since && `from the last ${since}`,
    error && `with the error type ${error}`,
  ];
  return `${status ?? "paused and failed"} runs ${conditions.filter(Boolean).join(", ")}`;
}

function RetryDialog({ selection, plan, onClose }) {
  const itemsByAction = Map.groupBy(plan.items, (item) => item.action);
  const retriedCount = plan.items.length - (itemsByAction.get("skip")?.length ?? 0);
  const facts = Object.fromEntries(itemsByAction.entries().map(([action, items]) => [ACTION_TITLES[action], items.length]));
  const preview = html`${plan.messages.map((message) => html`<${Notice} status="waiting">${message}<//>`)}
    ${plan.items.length > 0 && html`<${Facts} facts=${facts} /><${RetryItems} items=${plan.items} column=${ACTION_COLUMN} />`}`;
  if (!retriedCount) {
    return html`<${Dialog} title="Nothing to retry" wide=${plan.items.length > 0} onClose=${onClose}>
      <div class="stack">
        <p>The filters select ${describeSelection(selection)}.</p>
        ${preview}
        <div class="actions end"><${Button} onClick=${onClose}>Close<//></div>
      </div>
    <//>`;
  }
  const startRetry = async () => trackRetry(await api.post(["retries"], selection));
  return html`<${Ask} wide title="Retry ${plural(retriedCount, "run")}?" verb="Start the retry" act=${startRetry} onClose=${onClose}>
    <p>
      This retries the ${describeSelection(selection)}. A paused run keeps its finished work. A rerun repeats the work that
      failed or was undone, and reuses the rest.
    </p>
    ${preview}
  <//>`;
}

export function RetryButton({ filter: { flow, since, error, status, thread, batch } }) {
  const [preview, setPreview] = useState(null);
  const dryRun = useAction(async () => {
    const selection = { flow, since, error, status };
    try {
      setPreview({ selection, plan: await api.post(["retries"], { ...selection, dry_run: true }) });
    } catch (requestError) {
      toast(requestError.message);
    }
  });
  // A retry cannot select by thread or batch, so it would start runs that the page does not list.
  if (thread || batch || (status && !RETRIED_STATUSES.includes(status))) return null;
  return html`<${Button} requiredRole="operator" icon="rotate-ccw" busy=${dryRun.busy} onClick=${dryRun.run}>Retry<//>
    ${preview && html`<${RetryDialog} ...${preview} onClose=${() => setPreview(null)} />`}`;
}
