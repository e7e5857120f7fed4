// The named tokens: their list, and the dialogs that create and revoke one.
import { Actor } from "../access/actions.js";
import { Ask } from "../forms/dialog.js";
import { caller, getDenialReason, ROLES } from "../lib/access.js";
import { api } from "../lib/api.js";
import { useLoad } from "../lib/hooks.js";
import { html, useState } from "../lib/ui.js";
import { Button, CopyButton, Empty, Loaded, Time } from "../parts/basics.js";
import { Dialog } from "../parts/overlays.js";
import { Table } from "../parts/table.js";

const ROLE_DESCRIPTION =
  "A viewer reads. An approver also answers requests. An operator also starts and controls runs. An editor also changes prompts, commands and tokens.";

function createForm(flowNames) {
  const ownFlows = caller.get().flows;
  const properties = {
    name: { type: "string", title: "Name", description: "The record of each action shows this name." },
    role: { title: "Role", enum: ROLES, description: ROLE_DESCRIPTION },
    flows: { type: "array", title: "Flows", items: { enum: ownFlows ?? flowNames }, description: `With none listed, the token has access to ${ownFlows ? "the same flows as yours" : "all flows"}.` },
  };
  return { schema: { properties, required: ["name", "role"] }, initial: { role: "viewer" } };
}

/** The secret is only in this dialog's state, so closing the dialog discards it. */
function CreateDialog({ flowNames, onClose }) {
  const [created, setCreated] = useState(null);
  const createToken = async ({ flows, ...fields }) => setCreated(await api.post(["tokens"], { ...fields, flows: flows?.length ? flows : undefined }));
  if (!created) return html`<${Ask} stays title="New token" form=${createForm(flowNames)} verb="Create the token" act=${createToken} onClose=${onClose} />`;
  return html`<${Dialog} title="Copy the token of ${created.name}" onClose=${onClose}>
    <div class="stack">
      <p>It is shown only this once. Use it as a bearer token, or paste it on the sign-in page.</p>
      <div class="with-copy">
        <input class="grow mono" readonly aria-label="New token" value=${created.token} onFocus=${(event) => event.currentTarget.select()} />
        <${CopyButton} value=${created.token} label="Copy the token" />
      </div>
      <div class="actions end"><${Button} kind="primary" onClick=${onClose}>Done<//></div>
    </div>
  <//>`;
}

function RevokeDialog({ token: { name, directory }, onClose }) {
  return html`<${Ask} title="Revoke ${name}?" verb="Revoke the token" kind="danger" act=${() => api.delete(["tokens", name])} onClose=${onClose}>
    <p>Every program and browser that uses it loses access${directory ? "" : ", also to the other directories that are served with this store"}. ${name === caller.get().name && "You are signed in with it, so this signs you out."}</p>
  <//>`;
}

function createColumns(onRevoke) {
  const renderRevokeButton = (token) => html`<${Button} kind="small danger" label="Revoke ${token.name}" onClick=${() => onRevoke(token)}>Revoke<//>`;
  return [
    ["Name", ({ name }) => html`<strong>${name}</strong>`, "names"],
    ["Role", ({ role }) => html`<span class="tag">${role}</span>`],
    ["Flows", ({ flows }) => flows?.join(", ") ?? "All flows", "wraps fills"],
    ["Created", ({ created, actor }) => html`<${Time} value=${created} /> by <${Actor} actor=${actor} />`],
    ["", renderRevokeButton],
  ];
}

function TokenList({ flowNames }) {
  const tokens = useLoad((signal) => api.get(["tokens"], {}, signal), []);
  const [isCreateOpen, setCreateOpen] = useState(false);
  const [tokenToRevoke, setTokenToRevoke] = useState(null);
  function closeDialog() {
    setCreateOpen(false);
    setTokenToRevoke(null);
    tokens.reload();
  }
  const empty = html`<${Empty} icon="key-round" title="No named tokens">Give each person and program its own token, so that the record shows who did what.<//>`;
  const renderTokens = (rows) =>
    rows.length ? html`<${Table} label="Tokens" columns=${createColumns(setTokenToRevoke)} rows=${rows} keyOf=${({ name }) => name} />` : empty;
  return html`<div class="actions end"><${Button} kind="primary" icon="plus" onClick=${() => setCreateOpen(true)}>New token<//></div>
    <${Loaded} from=${tokens}>${renderTokens}<//>
    ${isCreateOpen && html`<${CreateDialog} flowNames=${flowNames} onClose=${closeDialog} />`}
    ${tokenToRevoke && html`<${RevokeDialog} token=${tokenToRevoke} onClose=${closeDialog} />`}`;
}

export function Tokens({ flowNames }) {
  const denialReason = getDenialReason("editor");
  if (denialReason) return html`<${Empty} icon="key-round" title="Only an editor manages tokens">${denialReason}<//>`;
  return html`<${TokenList} flowNames=${flowNames} />`;
}
