import { html, useState } from "../lib/ui.js";
import { Button } from "./basics.js";

/** `columns` is a list of `[heading, cell(row), class]`. */
export const Table = ({ label, columns, rows, keyOf = (row) => row.id }) =>
  html`<div class="panel">
    <div class="table">
      <table aria-label=${label}>
        <thead><tr>${columns.map(([heading, , kind]) => html`<th scope="col" class=${kind}>${heading}</th>`)}</tr></thead>
        <tbody>
          ${rows.map((row) => html`<tr key=${keyOf(row)}>${columns.map(([heading, cell, kind]) => html`<td class=${kind} data-heading=${heading}>${cell(row)}</td>`)}</tr>`)}
        </tbody>
      </table>
    </div>
  </div>`;

/** Paging by cursors. It starts again when `filter` changes; `controls(next)` gives its buttons. */
export function usePages(filter) {
  const [state, setState] = useState({});
  const key = JSON.stringify(filter);
  const cursors = state.key === key ? state.cursors : [];
  const turn = (to) => setState({ key, cursors: to });
  const controls = (next) =>
    (cursors.length > 0 || next) &&
    html`<nav class="actions end" aria-label="Pages">
      <span class="muted">Page ${cursors.length + 1}</span>
      <${Button} icon="arrow-left" label="Previous page" disabled=${!cursors.length} onClick=${() => turn(cursors.slice(0, -1))} />
      <${Button} icon="arrow-right" label="Next page" disabled=${!next} onClick=${() => turn([...cursors, next])} />
    </nav>`;
  return { cursor: cursors.at(-1), controls };
}
