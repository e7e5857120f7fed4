// The table of schedules, and one schedule with its firings.
import { ActionFold, Actor, useScheduleActions } from "../access/actions.js";
import { capital, clip, cost, count, plural } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Empty, Facts, Notice, Section, Status, Time } from "../parts/basics.js";
import { RunLink, TriggerLink } from "../parts/links.js";
import { createOffsetLoader, PagedTable } from "../parts/paged-table.js";
import { Table } from "../parts/table.js";
import { getSchedulePath } from "./schedule-actions.js";
import { describeRule, ScheduledTime } from "./schedule-times.js";
import { listWarnings } from "./trigger-list.js";

const MAX_MESSAGE_LENGTH = 400;

/** A firing that started a run shows the status of that run, unless the run was pruned. */
const FiringStatus = ({ firing }) => html`<${Status} status=${firing.run_status ?? firing.status} />`;

function renderFiringTime({ time, last_time: lastTime, count: timeCount }) {
  return html`<${ScheduledTime} value=${time} />
    ${timeCount > 1 && html`<div class="muted">${plural(timeCount, "time")}, until <${ScheduledTime} value=${lastTime} /></div>`}`;
}

/** Renders `text` with the id `run` as a link. The link follows the text if that does not contain the id. */
function renderWithRunLink(text, run) {
  if (!run) return text;
  const [before, ...rest] = text.split(run);
  return html`${before}${!rest.length && " "}<${RunLink} id=${run} />${rest.join(run)}`;
}

function renderFiringDetail({ run, run_status: runStatus, message, blocking_run: blockingRun }) {
  if (runStatus) return html`<${RunLink} id=${run} />`;
  if (message) return renderWithRunLink(clip(message, MAX_MESSAGE_LENGTH), blockingRun);
  return run && html`<span class="mono muted">${run}</span>`;
}

const SCHEDULE_COLUMNS = [
  ["Schedule", ({ flow, name }) => html`<${TriggerLink} class="row-link" flow=${flow} name=${name}>${flow} / <strong>${name}</strong><//>`, "names"],
  ["State", ({ status }) => html`<${Status} status=${status} />`],
  ["Rule", describeRule, "names"],
  ["Next time", ({ next_times: [time] }) => time && html`<${ScheduledTime} value=${time} withDistance />`, "labelled"],
  ["Last firing", ({ last_firing: firing }) => firing && html`<${FiringStatus} firing=${firing} /> <${Time} value=${firing.last_time} />`, "labelled"],
];
const FIRING_COLUMNS = [
  ["Time", renderFiringTime, "times"],
  ["Outcome", (firing) => html`<${FiringStatus} firing=${firing} />`],
  ["Source", ({ source }) => capital(source)],
  ["Run or reason", renderFiringDetail, "wraps"],
];

function Warnings({ schedule, title }) {
  const warnings = listWarnings(schedule);
  const message = renderWithRunLink(warnings.join("\n"), schedule.blocking_run);
  return warnings.length > 0 && html`<${Notice} status="waiting" title=${title}>${message}<//>`;
}

export function ScheduleTable({ schedules }) {
  if (!schedules.length) {
    return html`<${Empty} icon="calendar-clock" title="No schedules">
      Give a flow a trigger with <code>cron</code> or <code>interval</code>, and it appears here.
    <//>`;
  }
  return html`${schedules.map((schedule) => html`<${Warnings} key=${schedule.id} schedule=${schedule} title="${schedule.flow} / ${schedule.name}" />`)}
    <${Table} label="Schedules" columns=${SCHEDULE_COLUMNS} rows=${schedules} />`;
}

export function ScheduleDetails({ schedule, flowLink }) {
  const { paused, queued, next_times: nextTimes } = schedule;
  const facts = {
    Flow: flowLink,
    Rule: describeRule(schedule),
    Overlap: schedule.overlap,
    "Catch-up": schedule.catchup,
    "Cost limit": schedule.max_cost !== null && cost(schedule.max_cost),
    "Token limit": schedule.max_tokens !== null && count(schedule.max_tokens),
    Queued: queued > 0 && count(queued),
  };
  const version = JSON.stringify([paused, queued, schedule.last_firing]);
  const actions = useScheduleActions(schedule, version);
  const pausedBy = actions.findLast(({ kind }) => kind === "pause_schedule")?.actor;
  const pauseTitle = paused && html`Paused <${Time} value=${paused} />${pausedBy && html` by <${Actor} actor=${pausedBy} />`}`;
  const noFirings = html`<p class="muted">It has not fired yet.</p>`;
  return html`<${Warnings} schedule=${schedule} />
    ${paused && html`<${Notice} status="paused" title=${pauseTitle}>${schedule.pause_reason}<//>`}
    <div class="panel"><div class="panel-body">
      <${Facts} facts=${facts} />
      ${nextTimes.length > 0 &&
      html`<${Section} title="Next times">
        <ol class="next-times" aria-label="Next times">${nextTimes.map((time) => html`<li key=${time}><${ScheduledTime} value=${time} withDistance /></li>`)}</ol>
      <//>`}
      <${ActionFold} actions=${actions} />
    </div></div>
    <${Section} title="Firings">
      <${PagedTable} label="Firings" columns=${FIRING_COLUMNS} keyOf=${({ source, time }) => `${source} ${time}`} loadPage=${createOffsetLoader([...getSchedulePath(schedule), "firings"])} version=${version} empty=${noFirings} />
    <//>`;
}
