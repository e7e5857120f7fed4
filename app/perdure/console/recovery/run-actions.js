// The controls that pause and resume a run, and the dialog that skips one of its failed steps.
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { html, useState } from "../lib/ui.js";
import { Button } from "../parts/basics.js";
import { toast } from "../parts/overlays.js";

export const PAUSE_FORM = {
  schema: { properties: { reason: { type: "string", title: "Reason", default: null } } },
  initial: {},
};
const OUTPUT_FIELD = {
  type: "object",
  title: "Outputs",
  description: "A JSON object with the outputs that later steps read.",
};

function PauseDialog({ feed, onClose }) {
  async function pauseRun(body) {
    await api.post(["runs", feed.id, "pause"], body);
    toast("The run pauses when its steps in progress have finished");
    feed.refresh();
  }
  return html`<${Ask} title="Pause this run?" verb="Pause the run" form=${PAUSE_FORM} act=${pauseRun} onClose=${onClose}>
    <p>Its steps in progress finish, and no new step starts. Nothing is undone.</p>
  <//>`;
}

function EditedFlowDialog({ feed, onClose }) {
  async function resumeRun() {
    await api.post(["runs", feed.id, "resume"], { current_flow: true });
    feed.refresh();
  }
  return html`<${Ask} title="Resume on the edited flow?" verb="Resume the run" act=${resumeRun} onClose=${onClose}>
    <p>
      The run continues on the served file of <strong>${feed.record.flow}</strong> and its Python code, as they are now.
      Finished work is kept. An edit that would invalidate it is rejected, and the run stays paused.
    </p>
  <//>`;
}

/** The header buttons of a run that can be paused, or is paused. `resume` is the action that resumes it. */
export function PauseControls({ feed, resume }) {
  const [OpenDialog, setOpenDialog] = useState(null);
  const { status, batch } = feed.record;
  // The rows of a batch share one flow, so only the batch can resume on an edited one.
  const canChangeFlow = !batch;
  const openDialog = (component) => () => setOpenDialog(() => component);
  return html`${status === "running" && html`<${Button} requiredRole="operator" icon="pause" onClick=${openDialog(PauseDialog)}>Pause<//>`}
    ${status === "paused" &&
    html`<${Button} requiredRole="operator" kind="primary" icon="play" busy=${resume.busy} onClick=${resume.run}>Resume<//>
      ${canChangeFlow && html`<${Button} requiredRole="operator" icon="code" onClick=${openDialog(EditedFlowDialog)}>Resume on the edited flow<//>`}`}
    ${OpenDialog && html`<${OpenDialog} feed=${feed} onClose=${() => setOpenDialog(null)} />`}`;
}

export function SkipDialog({ feed, path, onClose }) {
  const example = feed.steps.get(path)?.type === "llm" ? { text: "…" } : { name: "value" };
  const form = { schema: { properties: { output: { ...OUTPUT_FIELD, examples: [example] } } }, initial: {} };
  const hasOtherFailedSteps = feed.record.failed_steps.some((failedPath) => failedPath !== path);
  async function skipStep({ output }) {
    await api.post(["runs", feed.id, "skip"], { node: path, output });
    feed.refresh();
  }
  return html`<${Ask} title="Skip ${path}?" verb="Skip the step" form=${form} act=${skipStep} onClose=${onClose}>
    <p>
      The step does not run again, and the steps that depend on it get these outputs.${" "}
      ${hasOtherFailedSteps ? "The run stays paused, because other steps have failed." : "The run then continues."}
    </p>
  <//>`;
}
