// The `on_error` start option of runs and batches.
import { html, useId } from "../lib/ui.js";
import { Select } from "../parts/basics.js";

const TITLE = "If a step fails";
const OPTIONS = [
  ["", "Follow the flow's policy"],
  ["pause", "Pause, and keep finished work"],
  ["interrupt", "Fail, and undo finished work"],
];

export const ERROR_POLICY_FIELD = {
  title: TITLE,
  enum: ["pause", "interrupt"],
  description: "“pause” keeps the row's finished work until you resume it. “interrupt” fails the row and undoes that work.",
};

/** `value` is undefined for the flow's own policy. */
export function ErrorPolicySelect({ value, onChange }) {
  const id = useId();
  return html`<div class="field">
    <label for=${id}>${TITLE}</label>
    <${Select} id=${id} options=${OPTIONS} value=${value} onChange=${(policy) => onChange(policy || undefined)} />
  </div>`;
}
