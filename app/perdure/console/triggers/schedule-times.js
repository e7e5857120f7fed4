// A schedule's rule and times, in its own time zone.
import { formatInterval, fromNow } from "../lib/format.js";
import { useTick } from "../lib/hooks.js";
import { html } from "../lib/ui.js";

const LOCAL_TIME_LENGTH = "2000-01-01T00:00:00".length;
const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", weekday: "short", day: "numeric", month: "short", year: "numeric" });

export function describeRule({ cron, timezone, interval }) {
  if (cron) return html`<code>${cron}</code> <span class="muted">${timezone}</span>`;
  return html`Every ${formatInterval(interval)} <span class="muted">${timezone}</span>`;
}

/** Formats the ISO time `value` as written, because the browser's time zone rules can differ from the server's. */
export function formatLocalTime(value) {
  const localTime = value.slice(0, LOCAL_TIME_LENGTH);
  const date = DATE_FORMAT.format(new Date(`${localTime}Z`)).replace(",", "");
  return `${date}, ${localTime.split("T")[1].replace(/:00$/, "")}`;
}

export function ScheduledTime({ value, withDistance }) {
  useTick(withDistance && 30_000);
  return html`<time datetime=${value} title=${value}>${formatLocalTime(value)}</time>${withDistance && html` <span class="muted">${fromNow(value)}</span>`}`;
}
