// The list of all triggers, and the page of one schedule or webhook.
import { href, setQuery } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Empty, Loaded, Page, Status, Tabs } from "../parts/basics.js";
import { FlowFilter } from "../parts/filters.js";
import { ScheduleActions } from "../triggers/schedule-actions.js";
import { ScheduleDetails, ScheduleTable } from "../triggers/schedules.js";
import { InvalidEditNotices } from "../triggers/trigger-list.js";
import { WebhookDetails, WebhookOverview } from "../triggers/webhooks.js";

const TRAIL = [["Triggers", href(["triggers"])]];

function TriggerTabs({ data, query }) {
  const { flow } = query;
  const isSelected = (trigger) => !flow || trigger.flow === flow;
  const schedules = data.schedules.filter(isSelected);
  const webhooks = data.webhooks.filter(isSelected);
  const tabs = [
    { id: "schedules", name: "Schedules", count: schedules.length },
    { id: "webhooks", name: "Webhooks", count: webhooks.length },
  ];
  const defaultTab = webhooks.length && !schedules.length ? "webhooks" : "schedules";
  const tab = tabs.some(({ id }) => id === query.tab) ? query.tab : defaultTab;
  return html`<${InvalidEditNotices} data=${data} flow=${flow} />
    <${Tabs} label="Triggers" tabs=${tabs} current=${tab} onChange=${(next) => setQuery({ tab: next })} />
    ${tab === "schedules" ? html`<${ScheduleTable} schedules=${schedules} />` : html`<${WebhookOverview} webhooks=${webhooks} query=${query} />`}`;
}

export function TriggersPage({ query, triggers }) {
  const flowNames = [...(triggers.data?.schedules ?? []), ...(triggers.data?.webhooks ?? [])].map(({ flow }) => flow);
  return html`<${Page} title="Triggers" actions=${html`<${FlowFilter} value=${query.flow} values=${flowNames.toSorted()} />`}>
    <${Loaded} from=${triggers}>${(data) => html`<${TriggerTabs} data=${data} query=${query} />`}<//>
  <//>`;
}

export function TriggerPage({ id: flow, name, query, triggers }) {
  const schedule = triggers.data?.schedules.find((each) => each.flow === flow && each.name === name);
  const webhook = triggers.data?.webhooks.find((each) => each.flow === flow && each.trigger === name);
  const flowLink = html`<a href=${href(["flows", flow])}>${flow}</a>`;
  function renderDetails() {
    if (schedule) return html`<${ScheduleDetails} schedule=${schedule} flowLink=${flowLink} />`;
    if (webhook) return html`<${WebhookDetails} webhook=${webhook} flowLink=${flowLink} query=${query} />`;
    return html`<${Empty} icon="search" title="There is no such trigger">It may have been renamed, or removed from ${flowLink}.<//>`;
  }
  const status = schedule && html`<span role="status" aria-label="Schedule state"><${Status} status=${schedule.status} /></span>`;
  const actions = schedule && html`<${ScheduleActions} schedule=${schedule} onChange=${triggers.reload} />`;
  return html`<${Page} title=${name ?? flow} trail=${TRAIL} beside=${status} actions=${actions}>
    <${InvalidEditNotices} data=${triggers.data} flow=${flow} />
    <${Loaded} from=${triggers}>${renderDetails}<//>
  <//>`;
}
