// What concerns the whole server: notifications, tokens, and the record of actions.
import { ActionTable } from "../access/actions.js";
import { caller } from "../lib/access.js";
import { api } from "../lib/api.js";
import { useLoad } from "../lib/hooks.js";
import { setQuery } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Page, Tabs } from "../parts/basics.js";
import { Notifications } from "../settings/notifications.js";
import { Tokens } from "../settings/tokens.js";

const TABS = [
  { id: "notifications", name: "Notifications", Content: Notifications },
  { id: "tokens", name: "Tokens", Content: Tokens },
  { id: "actions", name: "Actions", Content: ActionTable },
];

export function SettingsPage({ query }) {
  const flows = useLoad((signal) => api.get(["flows"], {}, signal), []).data ?? [];
  const { id: tab, Content } = TABS.find(({ id }) => id === query.tab) ?? TABS[0];
  const { name, role, flows: ownFlows } = caller.get();
  const identity = html`<span class="muted identity">Signed in as <strong>${name}</strong>, ${role} of ${ownFlows?.join(", ") ?? "all flows"}</span>`;
  return html`<${Page} title="Settings" actions=${identity}>
    <${Tabs} label="Settings" tabs=${TABS} current=${tab} onChange=${(next) => setQuery({ tab: next })} />
    <${Content} query=${query} flowNames=${flows.map((flow) => flow.name)} />
  <//>`;
}
