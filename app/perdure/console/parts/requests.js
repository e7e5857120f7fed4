// Questions to a person, each with its form.
import { buildDataTerms } from "../forms/data-terms.js";
import { valueOf } from "../forms/draft.js";
import { Form } from "../forms/form.js";
import { getDenialReason } from "../lib/access.js";
import { api } from "../lib/api.js";
import { count, formatInterval, fromNow } from "../lib/format.js";
import { useAction } from "../lib/hooks.js";
import { href } from "../lib/router.js";
import { html, useState } from "../lib/ui.js";
import { Button, Icon, Notice, Time } from "./basics.js";
import { BUDGET_FORM } from "./budget.js";
import { Text } from "./text.js";
import { Json } from "./value.js";
import { isWait, WaitCard } from "./waits.js";

const PAGE = 25;
const NO_FORM = { schema: {}, initial: {} };
// Characters that reorder or hide text, so that what is read is not what would run.
const UNSEEN = /[\u200b\u202a-\u202e\u2060\u2066-\u2069\u{e0001}-\u{e007f}]/gu;

/** How to ask each kind of request: its title, its form, and the call that says yes with the form's value. */
function termsOf({ kind, tool, node, schema, arguments: initial }) {
  if (kind === "tool" || kind === "node") {
    const form = { schema: schema ?? {}, initial: initial ?? {} };
    const title = tool ? `Call ${tool}?` : `Run ${node}?`;
    return { title, form, editable: true, prefix: "arguments.", fields: (value, edited) => (edited ? { arguments: value } : {}) };
  }
  if (kind === "approval" && schema) return { title: "Your answer is needed", ...buildDataTerms(schema, "answer") };
  if (kind === "undo") {
    const terms = { title: `Undo ${node.replace(/~undo$/, "")}?`, shown: initial, yes: "Run the undo", no: "Skip the undo" };
    return schema ? { ...terms, ...buildDataTerms(schema, "outputs") } : terms;
  }
  if (kind === "budget") return { title: "The budget is spent", form: BUDGET_FORM, yes: "Resume", resumes: true };
  if (kind === "uncertain") return { title: `Run ${node} again?`, shown: initial, yes: "Run it again" };
  return { title: kind === "approval" ? "Approval is needed" : "Carry on?", shown: initial };
}

export function Unseen({ value, subject = "The arguments hold" }) {
  const found = new Set(JSON.stringify(value ?? "").match(UNSEEN));
  const names = [...found].slice(0, 8).map((each) => `U+${each.codePointAt(0).toString(16).toUpperCase()}`);
  return names.length > 0 && html`<${Notice} status="waiting">${subject} characters that hide or reorder text: ${names.join(", ")}.<//>`;
}

function RequestCard({ request, linked, onAnswer }) {
  const { title, form = NO_FORM, editable, prefix, fields, shown, yes = "Approve", no = "Reject", resumes } = termsOf(request);
  const [draft, setDraft] = useState(null);
  const [comment, setComment] = useState("");
  const [given, setGiven] = useState();
  const edited = editable && draft !== null;
  const closed = given ?? (request.gone && "No longer open");
  const denialReason = getDenialReason("approver") && getDenialReason(resumes ? "operator" : "approver");
  const editDenialReason = editable ? getDenialReason("editor") : resumes && getDenialReason("operator");
  const answer = useAction(async (approved) => {
    if (closed) return;
    const value = approved && (await valueOf(form, draft ?? form.initial));
    const body = { request: request.id, comment: comment.trim() || null, ...(approved && fields?.(value, edited)) };
    if (approved && resumes) await api.post(["runs", request.run, "resume"], value);
    else await api.post(["runs", request.run, approved ? "approve" : "reject"], body);
    setGiven(approved ? (resumes ? "Resumed" : "Approved") : "Rejected");
    onAnswer();
  });
  // The second click of a double one could land on a request that has just taken this one's place.
  const once = (approved) => (event) => event.detail < 2 && answer.run(approved);
  return html`<article class="request" aria-label=${title} data-status=${closed ? "cancelled" : "waiting"}>
    <header>
      <span class="tile" data-type=${closed ? "set" : "approval"}><${Icon} name=${request.tool ? "wrench" : "hand"} /></span>
      <div class="grow">
        <h2>${title}</h2>
        <div class="muted">
          ${linked && html`<strong>${request.flow}</strong>${" · "}<a href=${href(["runs", request.run])}>${request.run}</a>${" · "}`}${request.node}${" · "}<${Time} value=${request.created} />${request.expires && ` · expires ${fromNow(request.expires)}`}${request.reminder_interval && ` · reminds every ${formatInterval(request.reminder_interval)}`}
        </div>
      </div>
    </header>
    <div class="stack">
      ${request.message && html`<div><${Text} text=${request.message} /></div>`}
      <${Unseen} value=${request.arguments} />
      ${shown && html`<${Json} value=${shown} />`}
      <${Form} form=${form} draft=${draft ?? form.initial} prefix=${prefix} error=${answer.error} locked=${Boolean(closed || denialReason)} readOnly=${Boolean(editDenialReason)} onChange=${setDraft} onSubmit=${() => answer.run(true)}>
        ${editDenialReason && !denialReason && html`<p class="muted">${resumes ? "Only an operator can raise the budget." : "Only an editor can change the arguments."}</p>`}
        <div class="actions end">
          ${!denialReason && html`<input class="grow comment" aria-label="Comment" placeholder="Comment (optional)" value=${comment} onInput=${(event) => setComment(event.currentTarget.value)} />`}
          ${closed || denialReason
            ? html`<strong role="status">${closed || denialReason}</strong>`
            : html`<div class="actions">
                ${edited && html`<${Button} kind="quiet" icon="undo-2" label="Undo the edits" onClick=${() => setDraft(null)} />`}
                <${Button} kind="danger" icon="x" onClick=${once(false)}>${no}<//>
                <${Button} requiredRole=${resumes && "operator"} kind="primary" icon="check" busy=${answer.busy} onClick=${once(true)}>${edited ? "Approve with edits" : yes}<//>
              </div>`}
        </div>
      <//>
    </div>
  </article>`;
}

export const requestKey = ({ run, id }) => `${run} ${id}`;

/** `linked` names each request's run. */
export function Requests({ requests, ...props }) {
  const [most, setMost] = useState(PAGE);
  return html`<div class="stack">
    ${requests.toSorted((a, b) => isWait(a) - isWait(b)).slice(0, most).map((request) => html`<${isWait(request) ? WaitCard : RequestCard} key=${requestKey(request)} request=${request} ...${props} />`)}
    ${requests.length > most && html`<${Button} onClick=${() => setMost(most + PAGE)}>Show more of the other ${count(requests.length - most)}<//>`}
  </div>`;
}
