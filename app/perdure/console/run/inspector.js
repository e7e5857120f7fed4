// One step: its answer, the exact requests behind it, and its attempts.
import { ActionList } from "../access/actions.js";
import { api } from "../lib/api.js";
import { cost, count, elapsed } from "../lib/format.js";
import { useLoad, useStickToEnd } from "../lib/hooks.js";
import { isText } from "../lib/json.js";
import { html, useState } from "../lib/ui.js";
import { Button, Empty, Facts, Fold, Loaded, Notice, Status, Tabs, TypeIcon } from "../parts/basics.js";
import { Requests } from "../parts/requests.js";
import { Json, NamedValue, NamedValues } from "../parts/value.js";
import { SkipButton } from "../recovery/failed-steps.js";
import { StepOutcomeNotice } from "../recovery/notices.js";
import { isSkippedAfterFailure } from "../recovery/step-states.js";
import { isModelProse } from "./feed.js";
import { drawnId, isOpen } from "./steps.js";
import { Stream, Thought } from "./stream.js";

const hasContent = (value) => (value ?? "") !== "" && value.length !== 0;

function ModelAnswer({ output, rich }) {
  const { text, thought, data, files, tool_calls, tool_results } = output;
  const shown = { Data: data, Files: files, "Tool calls": tool_calls, "Tool results": tool_results };
  return html`<${Thought} text=${thought} />
    ${text && html`<${NamedValue} name="Answer" value=${text} rich=${rich} />`}
    ${Object.entries(shown).map(([name, value]) => hasContent(value) && html`<${NamedValue} name=${name} value=${value} />`)}
    <${Fold} title="All outputs"><${Json} value=${output} /><//>`;
}

function Output({ run, step }) {
  const { status } = step.state;
  const stored = Boolean(step.finished) && (status !== "skipped" || isSkippedAfterFailure(step));
  const loaded = useLoad((signal) => (stored ? api.get(["runs", run, "step"], { node: step.path }, signal) : null), [stored, step.attempts, status === "skipped"]);
  const streamed = step.text || step.thought || step.tool_call || step.retry;
  const { error, ...output } = loaded.data?.output ?? {};
  if (Object.keys(output).length) {
    if (step.type === "llm") return html`<${ModelAnswer} output=${output} rich=${isModelProse(loaded.data)} />`;
    return html`<${NamedValues} values=${step.type === "branch" ? { Outputs: output } : output} />`;
  }
  if (streamed) return html`<${Stream} step=${step} />`;
  if (stored) return html`<${Loaded} from=${loaded}>${() => html`<p class="muted">It gave no outputs.</p>`}<//>`;
  const reasons = { pending: "It has not started.", skipped: "It was skipped.", running: "Working…", waiting: step.type === "wait" ? "It is waiting for an event." : "It is waiting for a person.", paused: "It continues when the run is resumed." };
  return html`<p class="muted">${reasons[status] ?? "Its steps are in the timeline."}</p>`;
}

const usageFacts = (usage) =>
  usage?.total_tokens ? { Tokens: `${count(usage.prompt_tokens)} in · ${count(usage.completion_tokens)} out`, Cost: cost(usage.cost) } : {};

function CallRequests({ calls }) {
  const sent = calls.filter((call) => call.request);
  if (!sent.length) return html`<${Empty} icon="code" title="No request yet">A request is recorded when its call ends.<//>`;
  const body = (call) => html`<${NamedValue} name="Body sent to the model" value=${call.request} />`;
  if (sent.length === 1) return sent.map(body);
  return sent.map(
    (call, at) =>
      html`<${Fold} key=${call.key} title="Call ${at + 1} of ${sent.length}" open=${at === sent.length - 1}>
        <div class="stack"><${Facts} facts=${usageFacts(call.usage)} />${body(call)}</div>
      <//>`,
  );
}

function PromptsUsed({ run, node }) {
  const all = useLoad((signal) => api.get(["prompts", "runs", run], {}, signal), [run]).data ?? [];
  const version = (kind) => {
    const prompt = all.find(({ name, versions }) => name === `${node}.${kind}` && versions > 0);
    return prompt && (prompt.version ? `Version ${prompt.version}` : "Not a saved version");
  };
  const facts = { "System prompt": version("system"), Prompt: version("prompt") };
  return Object.values(facts).some(Boolean) && html`<${Facts} facts=${facts} />`;
}

function FailedAttempt({ error }) {
  return html`<div class="stack">
    <${Notice} title="Attempt ${error.attempts}: ${error.type}">${error.message}<//>
    ${isText(error.response) && html`<${NamedValue} name="Response ${error.attempts}" value=${error.response} />`}
  </div>`;
}

/** Attempts are numbered across all of a step's calls. A call that succeeds, such as an agent's turn, uses no number. */
function Attempts({ calls }) {
  if (!calls.length) return html`<p class="muted">No call is recorded for this step.</p>`;
  const hasSeveralSuccesses = calls.filter((call) => call.output).length > 1;
  let failureCount = 0;
  return calls.map((call, index) => {
    failureCount = call.errors.at(-1)?.attempts ?? failureCount;
    const title = `Attempt ${failureCount + 1}${hasSeveralSuccesses ? `, call ${index + 1}` : ""}: succeeded`;
    return html`${call.errors.map((error) => html`<${FailedAttempt} error=${error} />`)}
    ${call.output && html`<${Notice} status="completed" title=${title} />`}`;
  });
}

function Calls({ run, step, view: View }) {
  const every = isOpen(step.status) && 3000;
  const calls = useLoad((signal) => api.get(["runs", run, "calls"], { node: step.path }, signal), [], { every, version: step.status });
  return html`<${Loaded} from=${calls}>${(data) => html`<${View} calls=${data} />`}<//>`;
}

export function Inspector({ feed, step, onClose, onRerun, onSkip }) {
  const [tab, setTab] = useState("output");
  const { status, started, finished } = step.state;
  const scrolling = useStickToEnd(status === "running" && tab === "output");
  const requests = feed.requestsIn(step.path);
  const actions = feed.record.actions.filter(({ target }) => target === step.path);
  const timed = Number.isFinite(started) && status !== "skipped" && !step.reused;
  const facts = { Duration: timed && elapsed(started, finished), Attempts: step.attempts || null, "Reminders so far": step.reminderCount, ...usageFacts(step.usage) };
  const tabs = [
    { id: "output", name: "Output" },
    step.type === "llm" && { id: "request", name: "Request" },
    { id: "attempts", name: "Attempts", count: step.attempts > 1 ? step.attempts : 0 },
  ];
  return html`<div class="panel-head">
      <span class="tile" data-type=${step.type ?? "item"}><${TypeIcon} type=${step.type} /></span>
      <div class="actions grow">
        <h2>${step.path}</h2>
        <${Status} status=${status} type=${step.type} />
        ${step.reused && html`<span class="tag">Reused</span>`}
        ${feed.record.failed_steps.includes(step.path) && html`<${SkipButton} kind="small last" path=${step.path} onSkip=${onSkip} />`}
        ${onRerun && html`<${Button} requiredRole="operator" kind="small last" icon="rotate-ccw" onClick=${onRerun}>Rerun from here<//>`}
      </div>
      <${Button} kind="quiet small" icon="x" label="Show the whole run" onClick=${onClose} />
    </div>
    ${(timed || step.usage) && html`<div class="inspector-facts"><${Facts} facts=${facts} /></div>`}
    <${Tabs} label="Step" tabs=${tabs} current=${tab} onChange=${setTab} />
    <div class="panel-body" role="tabpanel" aria-label=${tab} tabindex="0" ...${scrolling}>
      ${tab === "output"
        ? html`${status === "uncertain" && html`<${Notice} status=${status} title="It may or may not have taken effect">Check the system that it acts on before you repeat or undo it.<//>`}
            <${StepOutcomeNotice} step=${step} />
            ${actions.length > 0 && html`<${ActionList} actions=${actions} />`}
            ${step.error && html`<${Notice} title=${step.error.type}>${step.error.message}<//>`}
            ${step.progress && isOpen(status) && html`<p class="muted">${step.progress}</p>`}
            ${requests.length ? html`<${Requests} requests=${requests} onAnswer=${feed.refresh} />` : html`<${Output} run=${feed.id} step=${step} />`}`
        : html`${tab === "request" && html`<${PromptsUsed} run=${feed.id} node=${drawnId(step.path)} />`}<${Calls} run=${feed.id} step=${step} view=${tab === "request" ? CallRequests : Attempts} />`}
    </div>`;
}
