import { html, useMemo } from "../lib/ui.js";
import "../vendor/diff.js";

const MOST_MILLISECONDS = 500;

/** What changed between two texts, word by word. */
export function Difference({ before, after }) {
  const whole = [{ removed: true, value: before }, { added: true, value: after }];
  const parts = useMemo(() => Diff.diffWordsWithSpace(before, after, { timeout: MOST_MILLISECONDS }) ?? whole, [before, after]);
  if (before === after) return html`<p class="muted">They are the same.</p>`;
  const marked = ({ added, removed, value }) => (added ? html`<ins>${value}</ins>` : removed ? html`<del>${value}</del>` : value);
  return html`<div class="diff" role="group" aria-label="Difference" tabindex="0">${parts.map(marked)}</div>`;
}
