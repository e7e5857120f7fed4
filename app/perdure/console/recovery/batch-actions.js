// The actions that pause and resume a batch, as the `choices` of the batch page.
import { plural } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { BUDGET_FIELDS } from "../parts/budget.js";
import { PAUSE_FORM } from "./run-actions.js";

const RESUME_FORM = {
  schema: {
    properties: {
      current_flow: {
        type: "boolean",
        title: "Use the edited flow",
        description: "Continue on the served file and its Python code as they are now.",
      },
      ...BUDGET_FIELDS,
    },
  },
  initial: { current_flow: false },
};

/** `createPost(action)` returns the function that posts a form's value to that route of the batch. */
export function listPauseChoices(batch, createPost) {
  const pause = {
    name: "Pause",
    verb: "Pause the batch",
    icon: "pause",
    title: "Pause this batch?",
    form: PAUSE_FORM,
    act: createPost("pause"),
    children: html`<p>Its steps in progress finish, and no new row starts. Nothing is undone.</p>`,
  };
  const resume = {
    name: "Resume",
    icon: "play",
    title: "Resume this batch?",
    form: RESUME_FORM,
    act: createPost("resume"),
    children: batch.paused > 0 && html`<p>This also resumes ${plural(batch.paused, "paused row")}. Finished work is kept.</p>`,
  };
  const isResumable = ["paused", "interrupted"].includes(batch.status) || batch.paused > 0;
  return [batch.status === "running" && pause, isResumable && resume];
}
