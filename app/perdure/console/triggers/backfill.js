// The dialog that runs a schedule's times in a past range. It previews them with a dry run.
import { Form } from "../forms/form.js";
import { api } from "../lib/api.js";
import { count, plural } from "../lib/format.js";
import { useAction, useLoad } from "../lib/hooks.js";
import { html, useId, useState } from "../lib/ui.js";
import { Button, Notice, Problem } from "../parts/basics.js";
import { Dialog, toast } from "../parts/overlays.js";
import { formatLocalTime } from "./schedule-times.js";

const NO_FIELDS = { schema: {}, initial: {} };

function TimeField({ label, value, onChange }) {
  const id = useId();
  return html`<div class="field">
    <label for=${id}>${label}</label>
    <input id=${id} type="datetime-local" value=${value} onInput=${(event) => onChange(event.currentTarget.value)} />
  </div>`;
}

function Preview({ plan: { times, existing } }) {
  const title = times.length ? `${plural(times.length, "run")} would start` : "No run would start";
  const range = [...new Set([times.at(0), times.at(-1)])].filter(Boolean).map(formatLocalTime).join(" to ");
  const lines = [range, existing > 0 && `Times that have already run or are queued: ${count(existing)}`];
  return html`<${Notice} status=${times.length ? "running" : "skipped"} title=${title}>${lines.filter(Boolean).join("\n")}<//>`;
}

export function BackfillDialog({ schedule, path, onChange, onClose }) {
  const [start, setStart] = useState("");
  const [end, setEnd] = useState("");
  const requestBackfill = (isDryRun) => api.post([...path, "backfill"], { start, end, dry_run: isDryRun });
  const preview = useLoad(() => (start && end ? requestBackfill(true) : null), [start, end]);
  const isReady = preview.data?.times.length > 0;
  const backfill = useAction(async () => {
    if (!isReady) return;
    const { times } = await requestBackfill(false);
    toast(`Queued ${plural(times.length, "run")}`);
    onChange();
    onClose();
  });
  return html`<${Dialog} title="Backfill ${schedule.name}" onClose=${onClose}>
    <${Form} form=${NO_FIELDS} onSubmit=${backfill.run}>
      <p>This starts a run for each scheduled time in the range that has had none. The times are in ${schedule.timezone}.</p>
      <${TimeField} label="Start" value=${start} onChange=${setStart} />
      <${TimeField} label="End" value=${end} onChange=${setEnd} />
      ${preview.data && html`<${Preview} plan=${preview.data} />`}
      <${Problem} error=${preview.error ?? backfill.error} />
      <div class="actions end">
        <${Button} onClick=${onClose}>Go back<//>
        <${Button} type="submit" kind="primary" disabled=${!isReady} busy=${backfill.busy}>Start the backfill<//>
      </div>
    <//>
  <//>`;
}
