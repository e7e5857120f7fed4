// One thread, and the box to add to it.
import { inputsForm, omitSecrets, valueOf } from "../forms/draft.js";
import { Form } from "../forms/form.js";
import { getDenialReason } from "../lib/access.js";
import { api, newId } from "../lib/api.js";
import { seconds } from "../lib/format.js";
import { useAction, useLoad, useStickToEnd } from "../lib/hooks.js";
import { html, useEffect, useMemo, useRef, useState } from "../lib/ui.js";
import { Button, Empty, Fold, Loaded, Problem } from "../parts/basics.js";
import { Turn } from "./turn.js";

const PAGE = 15;

/** The thread's turns, with its runs that are under way or did not complete, oldest first. */
async function loadTurns(thread, signal) {
  const { runs } = await api.get(["runs"], { thread, limit: 200 }, signal);
  const stored = await api.get(["threads", thread], {}, signal).catch((error) => (error.status === 404 ? { turns: [] } : Promise.reject(error)));
  const kept = new Set(stored.turns.map(({ run }) => run));
  // A completed run that is not kept was replaced by a rerun.
  const others = runs.filter(({ id, status }) => !kept.has(id) && status !== "completed");
  const turns = [...stored.turns, ...others.map(({ id, created, finished }) => ({ run: id, time: finished ?? created, open: !finished }))];
  return turns.sort((a, b) => Boolean(a.open) - Boolean(b.open) || seconds(a.time) - seconds(b.time));
}

function Composer({ flow, thread, open, onSent }) {
  const { [flow.chat.message]: _, ...others } = flow.inputs;
  const form = inputsForm(others);
  const [draft, setDraft] = useState(form.initial);
  const [text, setText] = useState("");
  const denialReason = getDenialReason("operator");
  const box = useRef();
  const id = useMemo(newId, [text, draft]);
  useEffect(() => box.current.focus(), []);
  const stop = useAction(() => api.post(["runs", open, "cancel"]));
  const send = useAction(async () => {
    if (open || !text.trim()) return;
    const inputs = { ...(await valueOf(form, draft)), [flow.chat.message]: text };
    await api.post(["runs"], { flow: flow.name, inputs, thread, id });
    setText((now) => (now.startsWith(text) ? now.slice(text.length) : now));
    // A file belongs to the message that it was sent with, unless every turn needs one.
    const lasting = ([name, value]) => form.schema.required.includes(name) || ![value].flat().some((each) => each instanceof File);
    setDraft(Object.fromEntries(Object.entries(omitSecrets(form, draft)).filter(lasting)));
    onSent(id);
  });
  function press(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send.run();
  }
  const fields = html`<${Form} form=${form} draft=${draft} prefix="inputs." error=${send.error} onChange=${setDraft} onSubmit=${send.run} />`;
  return html`<div class="composer narrow">
    ${Object.keys(others).length ? html`<${Fold} title="Other inputs" open=${form.schema.required.length > 0 || Boolean(send.error)}>${fields}<//>` : html`<${Problem} error=${send.error} />`}
    <${Problem} error=${stop.error} />
    <div class="composer-box">
      <textarea ref=${box} rows="1" aria-label="Message" placeholder=${denialReason ?? "Write a message"} readonly=${Boolean(denialReason)} value=${text} onInput=${(event) => setText(event.currentTarget.value)} onKeyDown=${press} />
      ${open
        ? html`<${Button} requiredRole="operator" icon="square" label="Stop" busy=${stop.busy} onClick=${stop.run} />`
        : html`<${Button} requiredRole="operator" kind="primary" icon="arrow-up" label="Send" busy=${send.busy} onClick=${send.run} />`}
    </div>
  </div>`;
}

export function Conversation({ flow, thread, isNew, onChange }) {
  const earlier = useLoad((signal) => (isNew ? [] : loadTurns(thread, signal)), [thread]);
  const [added, setAdded] = useState([]);
  const [over, setOver] = useState([]);
  const [most, setMost] = useState(PAGE);
  const scrolling = useStickToEnd();
  const turns = [...(earlier.data ?? []), ...added.map((run) => ({ run, open: true }))];
  const open = turns.findLast((turn) => turn.open && !over.includes(turn.run))?.run;
  function sent(run) {
    setAdded([...added, run]);
    setMost(most + 1);
    onChange();
  }
  function finished(run) {
    setOver((old) => [...old, run]);
    if (run === open) onChange();
  }
  const list = () => turns.length
    ? html`<div class="narrow turns">
        ${turns.length > most && html`<${Button} onClick=${() => setMost(most + PAGE)}>Show earlier turns<//>`}
        ${turns.slice(-most).map((turn) => html`<${Turn} key=${turn.run} ...${turn} chat=${flow.chat} onFinish=${finished} />`)}
      </div>`
    : html`<${Empty} icon="message-square" title="Talk to ${flow.name}">${flow.description}<//>`;
  return html`<div class="panel-body" role="log" aria-label="Conversation" tabindex="0" ...${scrolling}><${Loaded} from=${earlier}>${list}<//></div>
    <${Composer} flow=${flow} thread=${thread} open=${open} onSent=${sent} />`;
}
