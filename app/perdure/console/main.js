import { caller } from "./lib/access.js";
import { api } from "./lib/api.js";
import { useLoad } from "./lib/hooks.js";
import { route } from "./lib/router.js";
import { session } from "./lib/session.js";
import { html, render, useErrorBoundary } from "./lib/ui.js";
import { BatchPage } from "./pages/batch.js";
import { BatchesPage } from "./pages/batches.js";
import { ChatPage } from "./pages/chat.js";
import { DeliveryPage } from "./pages/delivery.js";
import { FlowPage } from "./pages/flow.js";
import { FlowsPage } from "./pages/flows.js";
import { InboxPage } from "./pages/inbox.js";
import { RunPage } from "./pages/run.js";
import { RunsPage } from "./pages/runs.js";
import { SettingsPage } from "./pages/settings.js";
import { SignInPage } from "./pages/sign-in.js";
import { TriggerPage, TriggersPage } from "./pages/triggers.js";
import { Empty, Loaded, Notice, Page } from "./parts/basics.js";
import { Shell } from "./parts/shell.js";
import { usePausedWork } from "./recovery/paused-work.js";
import { countTriggerProblems, useTriggers } from "./triggers/trigger-list.js";

/** Each section's page, and its page for one item. */
const PAGES = new Map([
  ["flows", [FlowsPage, FlowPage]],
  ["chat", [ChatPage, ChatPage]],
  ["runs", [RunsPage, RunPage]],
  ["inbox", [InboxPage]],
  ["batches", [BatchesPage, BatchPage]],
  ["triggers", [TriggersPage, TriggerPage]],
  ["deliveries", [undefined, DeliveryPage]],
  ["settings", [SettingsPage]],
]);

const Missing = () => html`<${Page} title="Not found"><${Empty} icon="search" title="There is no such page" /><//>`;

function Guarded({ children }) {
  const [error] = useErrorBoundary((caught) => reportError(caught));
  return error ? html`<${Page} title="Error"><${Notice} title="This page could not be drawn">${error.message}<//><//>` : children;
}

function Console() {
  const { parts, query } = route.use();
  const [section = "flows", id, name] = parts;
  const requests = useLoad((signal) => api.get(["requests"], {}, signal), [], { every: 3000, version: section });
  const pausedWork = usePausedWork(section === "inbox");
  const triggers = useTriggers(section);
  const Current = PAGES.get(section)?.[id ? 1 : 0] ?? Missing;
  const place = parts.join("/");
  const counts = { inbox: (requests.data?.length ?? 0) + pausedWork.count, triggers: countTriggerProblems(triggers.data) };
  return html`<${Shell} section=${section === "deliveries" ? "triggers" : section} place=${place} counts=${counts}>
    <${Guarded} key=${place}><${Current} id=${id} name=${name} query=${query} requests=${requests} pausedWork=${pausedWork} triggers=${triggers} /><//>
  <//>`;
}

/** Renders the console once the token's role is known, because each page offers only what that role may do. */
function SignedIn() {
  async function loadCaller(signal) {
    const record = await api.get(["session"], {}, signal);
    if (!signal.aborted) caller.set(record);
    return record;
  }
  const loaded = useLoad(loadCaller, [], { every: (record) => !record && 3000 });
  return loaded.data ? html`<${Console} />` : html`<main class="sign-in"><${Loaded} from=${loaded} /></main>`;
}

function App() {
  const { token, reason } = session.use();
  return token ? html`<${SignedIn} key=${token} />` : html`<${SignInPage} reason=${reason} />`;
}

render(html`<${App} />`, document.getElementById("app"));
