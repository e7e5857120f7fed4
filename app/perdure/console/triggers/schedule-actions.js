// The header buttons of a schedule's page, and their dialogs.
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { plural } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Button } from "../parts/basics.js";
import { toast } from "../parts/overlays.js";
import { PAUSE_FORM } from "../recovery/run-actions.js";
import { BackfillDialog } from "./backfill.js";

const FIRING_MESSAGES = { started: "Started a run", failed: "The run could not start" };

export const getSchedulePath = ({ flow, name }) => ["schedules", flow, name];

/** Returns the actions that apply to `schedule` now. Each has the props of its button and of its `Ask` dialog. */
function listActions(schedule) {
  const { name, paused, queued } = schedule;
  const createPost = (action) => (body) => api.post([...getSchedulePath(schedule), action], body);
  async function triggerSchedule() {
    const firing = await createPost("trigger")();
    toast(FIRING_MESSAGES[firing.status] ?? "Queued a run");
  }
  const clear = {
    name: "Clear the queue",
    icon: "x",
    kind: "danger",
    title: `Drop ${plural(queued, "queued firing")}?`,
    text: "They are recorded as skipped. Runs that have started continue.",
    act: createPost("clear"),
  };
  const trigger = {
    name: "Run now",
    icon: "zap",
    title: `Run ${name} now?`,
    text: "This starts one run with the schedule's inputs and limits. Its next times do not change.",
    act: triggerSchedule,
  };
  const pause = {
    name: "Pause",
    icon: "pause",
    verb: "Pause the schedule",
    title: `Pause ${name}?`,
    text: "It does not fire until you resume it. Runs that have started continue.",
    form: PAUSE_FORM,
    act: createPost("pause"),
  };
  const resume = {
    name: "Resume",
    icon: "play",
    kind: "primary",
    verb: "Resume the schedule",
    title: `Resume ${name}?`,
    text: "It fires again from its next time. To run the times that passed while it was paused, use Backfill.",
    act: createPost("resume"),
  };
  return [queued > 0 && clear, trigger, paused ? resume : pause].filter(Boolean);
}

export function ScheduleActions({ schedule, onChange }) {
  const [openAction, setOpenAction] = useState(null);
  const [isBackfillOpen, setBackfillOpen] = useState(false);
  function closeDialog() {
    setOpenAction(null);
    onChange();
  }
  // Pause and Resume share a key, so that the button keeps the keyboard's focus when one replaces the other.
  const renderButton = (action) =>
    html`<${Button} key=${action.verb ? "state" : action.name} requiredRole="operator" icon=${action.icon} kind=${action.kind} onClick=${() => setOpenAction(action)}>${action.name}<//>`;
  return html`<${Button} requiredRole="operator" icon="rotate-ccw" onClick=${() => setBackfillOpen(true)}>Backfill<//>
    ${listActions(schedule).map(renderButton)}
    ${openAction && html`<${Ask} verb=${openAction.name} ...${openAction} onClose=${closeDialog}><p>${openAction.text}</p><//>`}
    ${isBackfillOpen &&
    html`<${BackfillDialog} schedule=${schedule} path=${getSchedulePath(schedule)} onChange=${onChange} onClose=${() => setBackfillOpen(false)} />`}`;
}
