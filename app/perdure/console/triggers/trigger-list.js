// The schedules and webhooks of the served flows, which the sidebar and several pages share.
import { api } from "../lib/api.js";
import { useLoad } from "../lib/hooks.js";
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";
import { Button, Notice } from "../parts/basics.js";

const ACTIVE_POLL_INTERVAL_MILLISECONDS = 3000;
const IDLE_POLL_INTERVAL_MILLISECONDS = 30_000;

async function loadTriggers(signal) {
  const [schedules, webhooks] = await Promise.all([api.get(["schedules"], {}, signal), api.get(["webhooks"], {}, signal)]);
  return { schedules, webhooks };
}

/** Polls the triggers: often on the pages of `section` that show them, and otherwise rarely, for the sidebar's badge. */
export function useTriggers(section) {
  const isShown = ["triggers", "flows"].includes(section);
  const every = isShown ? ACTIVE_POLL_INTERVAL_MILLISECONDS : IDLE_POLL_INTERVAL_MILLISECONDS;
  return useLoad(loadTriggers, [], { every, version: isShown && section });
}

const listTriggers = (data) => (data ? [...data.schedules, ...data.webhooks] : []);

export const hasTriggers = (data, flow) => listTriggers(data).some((trigger) => trigger.flow === flow);

/** Returns a map from each flow whose present file is invalid to its error. */
const mapInvalidEdits = (data) => new Map(listTriggers(data).filter(({ error }) => error).map(({ flow, error }) => [flow, error]));

/** Returns the warnings of `schedule`, without the one about an invalid edit, which has its own notice. */
export const listWarnings = ({ warnings, error }) => warnings.filter((warning) => !error || !warning.includes(error));

export function countTriggerProblems(data) {
  const warnedSchedules = data?.schedules.filter((schedule) => listWarnings(schedule).length > 0) ?? [];
  return mapInvalidEdits(data).size + warnedSchedules.length;
}

/** One notice for each invalid edit, or only for that of `flow`. The flow's own page is `brief`: it lists the errors. */
export function InvalidEditNotices({ data, flow, brief }) {
  const edits = [...mapInvalidEdits(data)].filter(([name]) => !flow || name === flow);
  return edits.map(([name, error]) => {
    const title = `The edit of ${name} is invalid, so its triggers still run the last valid version`;
    const action = html`<${Button} kind="small" href=${href(["flows", name])}>Open the flow<//>`;
    return html`<${Notice} key=${name} title=${title} action=${!brief && action}>${!brief && error}<//>`;
  });
}
