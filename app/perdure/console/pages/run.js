import { renderLastActor } from "../access/actions.js";
import { Ask } from "../forms/dialog.js";
import { api, newId } from "../lib/api.js";
import { capital, cost, count, elapsed, plural } from "../lib/format.js";
import { useAction, useLoad, useTick } from "../lib/hooks.js";
import { go, href, setQuery } from "../lib/router.js";
import { html, useEffect, useMemo, useState } from "../lib/ui.js";
import { Button, CopyButton, Facts, Loaded, Notice, Page, Problem, Spinner, Status, Time } from "../parts/basics.js";
import { TriggerLink } from "../parts/links.js";
import { toast } from "../parts/overlays.js";
import { isWait } from "../parts/waits.js";
import { Advice, RecoveryNotices } from "../recovery/notices.js";
import { PauseControls, SkipDialog } from "../recovery/run-actions.js";
import { useFeed } from "../run/feed.js";
import { RunGraph } from "../run/graph.js";
import { Inspector } from "../run/inspector.js";
import { LinkedRequest } from "../run/linked-request.js";
import { Overview } from "../run/overview.js";
import { Step } from "../run/steps.js";
import { Timeline } from "../run/timeline.js";

const TRAIL = [["Runs", href(["runs"])]];
const MAX_LISTED_PATHS = 5;

function Rerun({ id, node, onClose }) {
  const next = useMemo(newId, []);
  const act = async () => go(["runs", (await api.post(["runs", id, "rerun"], { from_node: node, id: next })).id]);
  return html`<${Ask} title=${node ? `Rerun from ${node}?` : "Rerun what did not finish?"} verb="Rerun" act=${act} onClose=${onClose}>
    <p>
      A new run repeats ${node && `${node} and all that depends on it, and `}whatever failed, was undone or has been edited
      in the flow, with their side effects. It reuses the rest at no cost.
    </p>
  <//>`;
}

function Cancel({ feed, onClose }) {
  async function act() {
    await api.post(["runs", feed.id, "cancel"]);
    toast("Cancelling the run");
    feed.refresh();
  }
  return html`<${Ask} title="Cancel this run?" verb="Cancel the run" kind="danger" act=${act} onClose=${onClose}>
    <p>Its running steps stop, and its finished work is undone.</p>
  <//>`;
}

function formatPaths(paths) {
  const remainder = paths.length - MAX_LISTED_PATHS;
  return paths.slice(0, MAX_LISTED_PATHS).join(", ") + (remainder > 0 ? ` and ${count(remainder)} more` : "");
}

function RunUndos({ feed, onClose }) {
  const act = () => api.post(["runs", feed.id, "cancel"]).then(feed.restart);
  return html`<${Ask} title="Run the pending undos?" verb="Run the undos" kind="danger" act=${act} onClose=${onClose}>
    <p>This undoes the work of ${formatPaths(feed.record.pending_undos)}. For an uncertain step, it asks you first.</p>
  <//>`;
}

function Summary({ record }) {
  const { id, flow, created, finished, usage, thread, batch, origin } = record;
  const link = (text, ...to) => text && html`<a href=${href(...to)}>${text}</a>`;
  const facts = {
    Run: html`<span class="with-copy"><span class="mono">${id}</span><${CopyButton} value=${id} label="Copy the run's id" /></span>`,
    Flow: link(flow, ["flows", flow]),
    Trigger: record.trigger && html`<${TriggerLink} flow=${flow} name=${record.trigger} />`,
    Started: html`<${Time} value=${created} />`,
    Duration: elapsed(created, finished),
    Tokens: count(usage.total_tokens),
    Cost: cost(usage.cost),
    Thread: link(thread, ["runs"], { thread }),
    Batch: link(batch, ["batches", batch]),
    "Rerun of": link(origin, ["runs", origin]),
    "Paused by": record.status === "paused" && !record.error && renderLastActor(record, "pause"),
    "Cancelled by": renderLastActor(record, "cancel"),
  };
  return html`<${Facts} facts=${facts} />`;
}

function Notices({ feed, chosen, onSelect, onRunUndos }) {
  const { status, error, undos, uncertain, pending_undos: pendingUndos } = feed.record;
  const requests = feed.record.requests.filter((request) => !isWait(request));
  const failedUndos = Object.keys(undos).filter((path) => undos[path].status === "failed");
  const show = (path, text = "Show") => html`<${Button} kind="small" onClick=${() => onSelect(path)}>${text}<//>`;
  return html`<${Problem} error=${feed.error} />
    ${feed.progress && html`<${Notice} status="running">${feed.progress}<//>`}
    ${status === "failed" && error && html`<${Notice} title=${`${error.node ?? "The run"} failed: ${error.type}`} action=${error.node && show(error.node)}>${error.message}<${Advice} record=${feed.record} /><//>`}
    <${RecoveryNotices} feed=${feed} onSelect=${onSelect} />
    ${failedUndos.length > 0 && html`<${Notice} title="${plural(failedUndos.length, "undo")} failed" action=${show(`${failedUndos[0]}~undo`)}>The work of ${failedUndos.slice(0, 5).join(", ")} may still stand.<//>`}
    ${uncertain.length > 0 && html`<${Notice} status="uncertain" title=${plural(uncertain.length, "uncertain step")} action=${show(uncertain[0])}>${formatPaths(uncertain)} may or may not have taken effect.<//>`}
    ${pendingUndos.length > 0 && html`<${Notice} status="waiting" title="${plural(pendingUndos.length, "undo")} did not run" action=${html`<${Button} requiredRole="operator" kind="small" icon="undo-2" onClick=${onRunUndos}>Run pending undos<//>`}>${status === "cancelled" && error && `${capital(error.message)}\n`}The work of ${formatPaths(pendingUndos)} has not been undone.<//>`}
    ${status === "interrupted" && html`<${Notice} status=${status} title="No worker has this run">Resuming it repeats no recorded call.<//>`}
    ${requests.length > 0 && chosen && feed.requestsIn(chosen).every(isWait) && html`<${Notice} status="waiting" title="${plural(requests.length, "request")} for you" action=${show(null, "Answer")} />`}`;
}

export function RunPage({ id, query, requests, pausedWork }) {
  const feed = useFeed(id);
  const graph = useLoad((signal) => api.get(["runs", id, "graph"], {}, signal), [id], { version: feed.resumeCount });
  const temporal = useLoad((signal) => api.get(["runs", id, "temporal"], {}, signal), [id]).data?.url;
  const [dialog, setDialog] = useState();
  const [following, setFollowing] = useState(true);
  const resume = useAction(() => api.post(["runs", id, "resume"]).then(feed.refresh));
  const { record, steps } = feed;
  // The inbox's count would otherwise lag behind what this page shows.
  useEffect(() => void (record && requests.reload()), [record?.requests.length]);
  useEffect(() => void (record && pausedWork.reload()), [record?.status === "paused"]);
  useTick(record && !record.finished && 500);
  if (!record) return html`<${Page} title=${id} trail=${TRAIL}>${feed.error ? html`<${Problem} error=${feed.error} />` : html`<${Spinner} />`}<//>`;

  const chosen = query.node;
  const followed = following && !query.request && !record.finished && record.status !== "paused" && !record.requests.length ? steps.speaker?.path : undefined;
  const path = chosen ?? followed;
  const step = path && (steps.get(path) ?? Object.assign(new Step(path, steps.root), { type: record.nodes[path]?.type }));
  const select = (node) => setQuery({ node });
  const close = () => setDialog(undefined);
  function leave() {
    setFollowing(false);
    setQuery({ node: null, request: null });
  }
  const rerunnable = record.finished && path && (Object.hasOwn(record.nodes, path) || (steps.get(path) && !path.includes("~undo")));
  const skip = (node) => setDialog({ skip: node });
  const actions = html`${/^https?:/.test(temporal) && html`<${Button} icon="external-link" href=${temporal} target="_blank" rel="noopener noreferrer">Temporal UI<//>`}
    ${record.status === "interrupted" && html`<${Button} requiredRole="operator" kind="primary" icon="play" busy=${resume.busy} onClick=${resume.run}>Resume<//>`}
    <${PauseControls} feed=${feed} resume=${resume} />
    ${!record.finished && html`<${Button} requiredRole="operator" kind="danger" icon="square" onClick=${() => setDialog({ cancel: true })}>Cancel<//>`}
    ${record.finished && record.status !== "completed" && html`<${Button} requiredRole="operator" kind=${record.status === "failed" && "primary"} icon="rotate-ccw" onClick=${() => setDialog({ rerun: true })}>Rerun<//>`}`;
  return html`<${Page} fills title=${record.flow} trail=${TRAIL} beside=${html`<span role="status" aria-label="Run status"><${Status} status=${record.status} /></span>`} actions=${actions}>
    <${Summary} record=${record} />
    <${Problem} error=${resume.error} />
    <${Notices} feed=${feed} chosen=${chosen} onSelect=${select} onRunUndos=${() => setDialog({ undos: true })} />
    <div class="run-panels">
      <div class="panel run-graph">
        <${Loaded} from=${graph}>${(data) => html`<${RunGraph} graph=${data} steps=${steps} path=${path} chose=${Boolean(chosen)} onSelect=${select} />`}<//>
      </div>
      <section class="panel run-details" aria-label="Details">
        ${step
          ? html`<${Inspector} key=${path} feed=${feed} step=${step} onClose=${leave} onSkip=${skip} onRerun=${rerunnable && (() => setDialog({ rerun: true, node: path }))} />`
          : query.request
          ? html`<${LinkedRequest} feed=${feed} id=${query.request} onClose=${leave} />`
          : html`<${Overview} feed=${feed} onSelect=${select} onSkip=${skip} />`}
      </section>
      <div class="panel run-timeline"><${Timeline} record=${record} steps=${steps} path=${chosen} onSelect=${select} /></div>
    </div>
    ${dialog?.cancel && html`<${Cancel} feed=${feed} onClose=${close} />`}
    ${dialog?.skip && html`<${SkipDialog} feed=${feed} path=${dialog.skip} onClose=${close} />`}
    ${dialog?.undos && html`<${RunUndos} feed=${feed} onClose=${close} />`}
    ${dialog?.rerun && html`<${Rerun} id=${id} node=${dialog.node} onClose=${close} />`}
  <//>`;
}
