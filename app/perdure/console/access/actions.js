// The record of who did what: as a list on the page of its subject, and as a table for the whole server.
import { api } from "../lib/api.js";
import { clip, count } from "../lib/format.js";
import { useLoad } from "../lib/hooks.js";
import { isText } from "../lib/json.js";
import { html, useState } from "../lib/ui.js";
import { Button, Empty, Fold, Time } from "../parts/basics.js";
import { FlowFilter } from "../parts/filters.js";
import { BatchLink, RunLink } from "../parts/links.js";
import { createCursorLoader, PagedTable } from "../parts/paged-table.js";

const PAGE_SIZE = 25;
const MAX_DETAIL_LENGTH = 300;
/** Each verb is followed by the action's target, if it has one. */
const VERBS = {
  approve: "approved",
  reject: "rejected",
  cancel: "cancelled",
  pause: "paused",
  resume: "resumed",
  skip: "skipped",
  retry: "retried",
  rerun: "reran",
  undo: "ran the pending undos",
  signal: "sent an event to",
  set_budget: "changed the budget",
  edit_prompt: "edited the prompt",
  save_template: "saved the template",
  delete_template: "deleted the template",
  delete_thread: "deleted the thread",
  create_token: "created the token",
  revoke_token: "revoked the token",
  pause_schedule: "paused the schedule",
  resume_schedule: "resumed the schedule",
  trigger_schedule: "triggered the schedule",
  backfill_schedule: "backfilled the schedule",
  clear_schedule: "cleared the queue of",
  delete_schedule: "deleted the schedules",
  replay_delivery: "replayed the delivery",
};

/** The prefix of `actor`, as in `token:ci` and `user:root`, is shown because a token and a user can have one name. */
export const Actor = ({ actor }) => html`<strong><bdi>${actor}</bdi></strong>`;

const describeAction = ({ kind, target, confirmed }) =>
  [VERBS[kind] ?? kind.replaceAll("_", " "), target, !confirmed && "(unconfirmed)"].filter(Boolean).join(" ");

export function ActionDetails({ details: { request: _, ...details } }) {
  const renderDetail = ([name, value]) =>
    html`<div key=${name} class="plain"><span class="muted">${name.replaceAll("_", " ")}:</span> ${clip(isText(value) ? value : JSON.stringify(value), MAX_DETAIL_LENGTH)}</div>`;
  return Object.entries(details).map(renderDetail);
}

/** `actions` is oldest first, and is shown newest first. `withRuns` links each action to its run. */
export function ActionList({ actions, withRuns }) {
  const [limit, setLimit] = useState(PAGE_SIZE);
  const renderAction = (action) =>
    html`<li key=${action.id}>
      <${Actor} actor=${action.actor} /> ${describeAction(action)} ${withRuns && html`<${RunLink} id=${action.run} />`}${" "}
      <span class="muted"><${Time} value=${action.created} /></span>
      <${ActionDetails} details=${action.details} />
    </li>`;
  return html`<ul class="action-list" aria-label="Actions">${actions.slice(-limit).toReversed().map(renderAction)}</ul>
    ${actions.length > limit &&
    html`<${Button} onClick=${() => setLimit(limit + PAGE_SIZE)}>Show more of the other ${count(actions.length - limit)}<//>`}`;
}

/** Returns who last did `kind` to the run or batch `record` itself, or undefined if nobody did. */
export function renderLastActor(record, kind) {
  const action = record.actions.findLast((each) => each.kind === kind && [null, record.id].includes(each.run));
  return action && html`<bdi>${action.actor}</bdi>`;
}

export const ActionFold = ({ actions, ...props }) =>
  actions.length > 0 && html`<${Fold} title="Actions (${count(actions.length)})"><${ActionList} actions=${actions} ...${props} /><//>`;

/** Returns the recent actions on `schedule`, oldest first. A change of `version` reloads them. */
export function useScheduleActions({ flow, name }, version) {
  async function loadActions(signal) {
    const { actions } = await api.get(["actions"], { flow, target: name }, signal);
    // A node can have the same name as the schedule.
    return actions.filter(({ kind }) => kind.endsWith("_schedule")).toReversed();
  }
  return useLoad(loadActions, [flow, name], { version }).data ?? [];
}

const COLUMNS = [
  ["Time", ({ created }) => html`<${Time} value=${created} />`],
  ["Actor", ({ actor }) => html`<${Actor} actor=${actor} />`, "names"],
  ["Action", (action) => html`${describeAction(action)}<${ActionDetails} details=${action.details} />`, "wraps fills"],
  ["Flow", ({ flow }) => flow, "names"],
  ["Run or batch", ({ run, batch }) => (run ? html`<${RunLink} id=${run} />` : html`<${BatchLink} id=${batch} />`), "ids"],
];

export function ActionTable({ query: { flow }, flowNames }) {
  const empty = html`<${Empty} icon="user" title="No actions yet">Approvals, cancellations, pauses and edits appear here, with who made them.<//>`;
  return html`<div class="actions"><${FlowFilter} value=${flow} values=${flowNames} /></div>
    <${PagedTable} label="Actions" columns=${COLUMNS} loadPage=${createCursorLoader("actions")} filter=${{ flow }} empty=${empty} />`;
}
