import { Conversation } from "../chat/conversation.js";
import { Ask } from "../forms/dialog.js";
import { api, newId } from "../lib/api.js";
import { plural } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { go, href, setQuery } from "../lib/router.js";
import { html, useRef, useState } from "../lib/ui.js";
import { Button, Empty, Loaded, Page, Select, Time } from "../parts/basics.js";

const PAGE = 50;
const MOST_THREADS = 500;

/** The thread in the address, or an id for the one that the first message will begin. */
function useThread(given) {
  const state = useRef({}).current;
  if (given) Object.assign(state, { id: given, unused: false });
  else if (!state.unused) Object.assign(state, { id: newId(), unused: true });
  return state.id;
}

function Chat({ flow, query }) {
  const thread = useThread(query.thread);
  const [limit, setLimit] = useState(PAGE);
  const [deleting, setDeleting] = useState(false);
  const threads = useLoad((signal) => api.get(["threads"], { flow: flow.name, limit }, signal), [], { version: limit });
  function changed() {
    setQuery({ thread });
    threads.reload();
  }
  async function remove() {
    await api.delete(["threads", thread]);
    threads.reload();
    go(["chat", flow.name]);
  }
  const list = (all) => html`${all.map(({ id, title, turns, updated }) =>
      html`<a key=${id} class="thread" href=${href(["chat", flow.name], { thread: id })} aria-current=${id === thread ? "page" : undefined}>
        <strong>${title || id}</strong><small>${plural(turns, "turn")} · <${Time} value=${updated} /></small>
      </a>`)}
    ${all.length === limit && limit < MOST_THREADS && html`<${Button} kind="quiet" onClick=${() => setLimit(limit + PAGE)}>Show older threads<//>`}`;
  return html`<div class="chat">
    <nav class="panel" aria-label="Threads">
      <div class="panel-head">
        <h2 class="grow">Threads</h2>
        ${query.thread && html`<${Button} requiredRole="operator" kind="quiet small" icon="trash" label="Delete this thread" onClick=${() => setDeleting(true)} />`}
        <${Button} kind="small" icon="plus" href=${href(["chat", flow.name])}>New<//>
      </div>
      <div class="threads"><${Loaded} from=${threads}>${list}<//></div>
    </nav>
    <div class="panel"><${Conversation} key=${thread} flow=${flow} thread=${thread} isNew=${!query.thread} onChange=${changed} /></div>
    ${deleting && html`<${Ask} title="Delete this thread?" verb="Delete" kind="danger" act=${remove} onClose=${() => setDeleting(false)}><p>Its turns are forgotten. The records of its runs stay.</p><//>`}
  </div>`;
}

async function loadFlows(name, signal) {
  const names = (await api.get(["flows"], {}, signal)).filter(({ chat }) => chat).map((flow) => flow.name);
  const chosen = name ?? names[0];
  return { names, flow: chosen && (await api.get(["flows", chosen], {}, signal)) };
}

export function ChatPage({ id, query }) {
  const loaded = useLoad((signal) => loadFlows(id, signal), [id]);
  const { names = [], flow } = loaded.data ?? {};
  const beside = flow?.chat && html`<${Select} label="Flow" value=${flow.name} options=${names.map((name) => [name, name])} onChange=${(name) => go(["chat", name])} />`;
  const none = html`<${Empty} icon="message-square" title=${flow ? `${flow.name} cannot chat` : "No chat flows"}>
    A chat flow has no faults, a text input, a reply, and a model node with <code>history: use</code>.
  <//>`;
  return html`<${Page} fills title="Chat" actions=${beside}>
    <${Loaded} from=${loaded}>${() => (flow?.chat ? html`<${Chat} flow=${flow} query=${query} />` : none)}<//>
  <//>`;
}
