// The `since` and `error` filters of the runs page.
import { setQuery } from "../lib/router.js";
import { html, useId } from "../lib/ui.js";
import { Select } from "../parts/basics.js";

const AGE_OPTIONS = [
  ["", "Any time"],
  ["15min", "Last 15 minutes"],
  ["1h", "Last hour"],
  ["6h", "Last 6 hours"],
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
];
/** These are only suggestions, because a `fail` node can have any error type. */
const PROVIDER_ERROR_TYPES = ["unavailable", "rate_limit", "auth", "quota", "timeout"];

/** `runs` are those on the page, whose error types are suggested too. */
export function RecoveryFilters({ since = "", error = "", runs = [] }) {
  const listId = useId();
  const isListedAge = AGE_OPTIONS.some(([age]) => age === since);
  const ageOptions = isListedAge ? AGE_OPTIONS : [...AGE_OPTIONS, [since, `Last ${since}`]];
  const errorTypes = new Set([...runs.flatMap((run) => run.error?.type ?? []), ...PROVIDER_ERROR_TYPES]);
  const applyErrorType = (event) => setQuery({ error: event.currentTarget.value.trim() });
  // The input is uncontrolled, so that a poll of the list does not discard what is being typed.
  return html`<${Select} label="Since" value=${since} options=${ageOptions} onChange=${(age) => setQuery({ since: age })} />
    <input class="error-filter" list=${listId} aria-label="Error type" placeholder="Any error type" defaultValue=${error} onChange=${applyErrorType} />
    <datalist id=${listId}>${[...errorTypes].map((type) => html`<option key=${type} value=${type} />`)}</datalist>`;
}
