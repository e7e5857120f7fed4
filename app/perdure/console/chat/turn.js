// One exchange of a chat. It is drawn from its run, or from the thread once the run has been pruned.
import { cost, count } from "../lib/format.js";
import { isFile, isText, toText } from "../lib/json.js";
import { href } from "../lib/router.js";
import { html, useEffect } from "../lib/ui.js";
import { CopyButton, Icon, Notice, Problem } from "../parts/basics.js";
import { StoredFile } from "../parts/file.js";
import { Requests } from "../parts/requests.js";
import { Text } from "../parts/text.js";
import { Value } from "../parts/value.js";
import { describeRetryWaits, PausedTurnNotice } from "../recovery/notices.js";
import { useFeed, useMarkdownTest } from "../run/feed.js";
import { Stream, Thought } from "../run/stream.js";

const Said = ({ text }) => html`<div class="said"><${Text} text=${text} /></div>`;
const files = (values) => values.flat().filter(isFile).map((file) => html`<${StoredFile} file=${file} />`);

const Remembered = ({ messages, rich }) =>
  messages.map(({ role, content }) => {
    const text = isText(content) ? content : content.map((part) => part.text ?? "").join("\n");
    return role === "user" ? html`<${Said} text=${text} />` : role === "assistant" && html`<div><${Text} text=${text} rich=${rich} /></div>`;
  });

function Working({ feed, chat }) {
  const { steps, record } = feed;
  if (record.status === "paused") return html`<${PausedTurnNotice} record=${record} />`;
  const busy = [...steps.all.values()].findLast((step) => step.status === "running");
  const note = record.status === "interrupted" ? "No worker has this turn. Open its run to resume it." : (describeRetryWaits(feed) ?? busy?.progress ?? feed.progress ?? (busy ? `Running ${busy.name}…` : "Working…"));
  return html`${chat.speakers.map((path) => steps.get(path)).filter(Boolean).map((step) => html`<${Stream} key=${step.path} step=${step} />`)}
    ${record.requests.length
      ? html`<${Requests} requests=${record.requests} onAnswer=${feed.refresh} />`
      : !busy?.text && html`<p class="actions muted"><${Icon} name="loader-circle" class="spin" />${note}</p>`}`;
}

function Answer({ record, chat }) {
  const reply = record.outputs[chat.reply];
  const isMarkdown = useMarkdownTest(record);
  if (record.status === "cancelled") return html`<p class="muted">Stopped. This turn is not part of the conversation.</p>`;
  if (record.status === "failed") return html`<${Notice} title="This turn failed: ${record.error?.type}">${record.error?.message}<//>`;
  const outputs = chat.speakers.map((path) => record.nodes[path]?.output ?? {});
  return html`${outputs.map(({ thought }) => html`<${Thought} text=${thought} />`)}
    ${isText(reply) ? html`<div><${Text} text=${reply} rich=${isMarkdown(reply)} /></div>` : html`<${Value} value=${reply ?? null} />`}
    ${files(outputs.map((output) => output.files ?? []))}`;
}

export function Turn({ run, messages, chat, onFinish }) {
  const feed = useFeed(run, { withSteps: false });
  const { record } = feed;
  useEffect(() => void (record?.finished && onFinish(run)), [record?.finished]);
  const pruned = feed.error?.status === 404 || (record && !Object.hasOwn(record.inputs, chat.message));
  if (pruned && messages) return html`<article class="turn"><${Remembered} messages=${messages} rich=${chat.speakers.length > 0} /></article>`;
  if (!record) return html`<${Problem} error=${feed.error} />`;
  const { total_tokens: tokens, cost: dollars } = record.usage;
  return html`<article class="turn" aria-busy=${!record.finished}>
    <${Said} text=${toText(record.inputs[chat.message] ?? "")} />
    ${files(Object.values(record.inputs))}
    <${record.finished ? Answer : Working} feed=${feed} record=${record} chat=${chat} />
    <${Problem} error=${feed.error} />
    <footer class="actions muted">
      ${record.status === "completed" && html`<${CopyButton} value=${record.outputs[chat.reply] ?? ""} label="Copy the reply" />`}
      <a href=${href(["runs", run])}>Open run</a>
      ${tokens > 0 && html`<span>${count(tokens)} tokens${dollars !== null && ` · ${cost(dollars)}`}</span>`}
    </footer>
  </article>`;
}
