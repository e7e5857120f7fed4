import { api } from "../lib/api.js";
import { plural } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { href } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Empty, Icon, Loaded, Page } from "../parts/basics.js";
import { InvalidEditNotices } from "../triggers/trigger-list.js";

const Card = ({ flow: { name, file, description, chat, faults } }) =>
  html`<a class="panel card" href=${href(["flows", name])}>
    <span class="actions">
      <span class="tile"><${Icon} name=${chat ? "message-square" : "workflow"} /></span>
      <h2 class="grow">${name}</h2>
      ${chat && html`<span class="tag">Chat</span>`}
      ${faults.length > 0 && html`<span class="status" data-status="failed"><${Icon} name="info" />${plural(faults.length, "fault")}</span>`}
    </span>
    <span class="description">${description}</span>
    <span class="mono muted">${file}</span>
  </a>`;

export function FlowsPage({ triggers }) {
  const flows = useLoad((signal) => api.get(["flows"], {}, signal), [], { every: 5000 });
  const [search, setSearch] = useState("");
  function cards(all) {
    const found = all.filter((flow) => `${flow.name} ${flow.description ?? ""}`.toLowerCase().includes(search.toLowerCase()));
    if (found.length) return html`<div class="cards">${found.map((flow) => html`<${Card} key=${flow.file} flow=${flow} />`)}</div>`;
    if (all.length) return html`<${Empty} icon="search" title="No flow matches" />`;
    return html`<${Empty} icon="workflow" title="No flows yet">Put a flow's YAML file in the served folder, or make one with <code>perdure init</code>.<//>`;
  }
  const actions = html`<input type="search" aria-label="Search flows" placeholder="Search flows" value=${search} onInput=${(event) => setSearch(event.currentTarget.value)} />`;
  return html`<${Page} title="Flows" actions=${actions}><${InvalidEditNotices} data=${triggers.data} /><${Loaded} from=${flows}>${cards}<//><//>`;
}
