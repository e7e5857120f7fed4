import { inputsForm, omitSecrets, valueOf } from "../forms/draft.js";
import { Form } from "../forms/form.js";
import { Graph } from "../graph/graph.js";
import { levelOf, Trail } from "../graph/levels.js";
import { api, newId } from "../lib/api.js";
import { useAction, useLoad } from "../lib/hooks.js";
import { go, href, setQuery } from "../lib/router.js";
import { html, useMemo, useState } from "../lib/ui.js";
import { Button, Empty, Facts, Loaded, Notice, Page, Tabs, TypeIcon } from "../parts/basics.js";
import { Prompts } from "../prompts/panel.js";
import { ErrorPolicySelect } from "../recovery/error-policy.js";
import { hasTriggers, InvalidEditNotices } from "../triggers/trigger-list.js";
import { NewBatch } from "./batches.js";

const TRAIL = [["Flows", href(["flows"])]];
/** What was typed for each flow, so that a second run starts from the first one's inputs. */
const drafts = new Map();

function StartForm({ flow }) {
  const form = inputsForm(flow.inputs);
  const key = JSON.stringify([flow.name, flow.inputs]);
  const [draft, setDraft] = useState(drafts.get(key) ?? form.initial);
  const [errorPolicy, setErrorPolicy] = useState();
  const id = useMemo(newId, [draft, errorPolicy]);
  const start = useAction(async () => {
    const run = await api.post(["runs"], { flow: flow.name, inputs: await valueOf(form, draft), id, on_error: errorPolicy });
    go(["runs", run.id]);
  });
  function change(next) {
    drafts.set(key, omitSecrets(form, next));
    setDraft(next);
  }
  return html`${!Object.keys(flow.inputs).length && html`<p class="muted">This flow takes no inputs.</p>`}
    <${Form} form=${form} draft=${draft} prefix="inputs." error=${start.error} onChange=${change} onSubmit=${start.run}>
      <${ErrorPolicySelect} value=${errorPolicy} onChange=${setErrorPolicy} />
      <div class="actions">
        <${Button} requiredRole="operator" type="submit" kind="primary" icon="play" busy=${start.busy}>Start run<//>
        <span class="muted roomy"><kbd>Ctrl</kbd> <kbd>Enter</kbd></span>
      </div>
    <//>`;
}

function NodeFacts({ graph, node }) {
  if (!node) return html`<${Empty} icon="workflow" title="Choose a node in the graph" />`;
  const first = graph.nodes.find(({ parent }) => parent === node.id);
  const facts = {
    Type: node.type,
    Model: node.model,
    "Waits for": graph.edges.filter(({ target }) => target === node.id).map(({ source }) => source).join(", "),
    "Runs when": node.when && html`<code>${node.when}</code>`,
    Tools: node.tools.join(", "),
    Approval: node.approve && "Asks a person first",
    Undo: node.undo && `A ${node.undo} step`,
  };
  return html`<div class="actions"><span class="tile" data-type=${node.type}><${TypeIcon} type=${node.type} /></span><h2>${node.id}</h2></div>
    ${node.description && html`<p>${node.description}</p>`}
    <${Facts} facts=${facts} />
    <div class="actions">
      ${first && html`<${Button} icon="layers" onClick=${() => setQuery({ node: first.id })}>Show its nodes<//>`}
      ${node.type === "llm" && html`<${Button} icon="sparkles" onClick=${() => setQuery({ tab: "prompts" })}>Its prompts<//>`}
    </div>`;
}

function Workbench({ flow, query }) {
  const node = flow.graph.nodes.find(({ id }) => id === query.node);
  const parent = node?.parent ?? null;
  const level = useMemo(() => levelOf(flow.graph, parent), [flow, parent]);
  const tabs = [{ id: "start", name: "Start" }, { id: "node", name: "Node" }, flow.graph.nodes.some(({ type }) => type === "llm") && { id: "prompts", name: "Prompts" }];
  const tab = tabs.some((each) => each.id && each.id === query.tab) ? query.tab : "start";
  const select = (name) => setQuery({ node: parent ? `${parent}.${name}` : name, tab: tab === "start" ? "node" : tab });
  return html`<div class="split">
    <div class="panel">
      <${Graph} key=${parent} graph=${level} selected=${node?.name} onSelect=${select}>
        ${parent && html`<${Trail} inside=${parent} onLeave=${() => setQuery({ node: parent })} />`}
      <//>
    </div>
    <div class="panel flow-side">
      <${Tabs} label="Flow" tabs=${tabs} current=${tab} onChange=${(tab) => setQuery({ tab })} />
      <div class="panel-body" role="tabpanel" aria-label=${tab}>
        ${tab === "start" && html`<${StartForm} key=${JSON.stringify(flow.inputs)} flow=${flow} />`}
        ${tab === "node" && html`<${NodeFacts} graph=${flow.graph} node=${node} />`}
        ${tab === "prompts" && html`<${Prompts} flow=${flow.name} node=${node?.id} />`}
      </div>
    </div>
  </div>`;
}

const Faults = ({ faults }) =>
  faults.map(({ file, line, field, message }) => html`<${Notice} title=${[[file, line].filter(Boolean).join(":"), field].filter(Boolean).join(" · ")}>${message}<//>`);

export function FlowPage({ id, query, triggers }) {
  const loaded = useLoad((signal) => api.get(["flows", id], {}, signal), [id], { every: 5000 });
  const [batching, setBatching] = useState(false);
  const actions = html`${loaded.data?.chat && html`<${Button} icon="message-square" href=${href(["chat", id])}>Chat<//>`}
    ${loaded.data?.graph && html`<${Button} requiredRole="operator" icon="table" onClick=${() => setBatching(true)}>Run a table<//>`}
    ${hasTriggers(triggers.data, id) && html`<${Button} icon="zap" href=${href(["triggers"], { flow: id })}>Its triggers<//>`}
    <${Button} icon="activity" href=${href(["runs"], { flow: id })}>Its runs<//>`;
  return html`<${Page} fills title=${id} trail=${TRAIL} actions=${actions}>
    <${InvalidEditNotices} brief data=${triggers.data} flow=${id} />
    <${Loaded} from=${loaded}>
      ${(flow) => html`${flow.description && html`<p class="muted">${flow.description}</p>`}
        ${flow.graph ? html`<${Workbench} flow=${flow} query=${query} />` : html`<${Faults} faults=${flow.faults} />`}`}
    <//>
    ${batching && html`<${NewBatch} flows=${[id]} onClose=${() => setBatching(false)} />`}
  <//>`;
}
