export const count = (number) => number.toLocaleString("en-US");

export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

/** Seconds since the epoch, from those or an ISO date. */
export const seconds = (time) => (typeof time === "string" ? Date.parse(time) / 1000 : time);

export function duration(span) {
  const whole = Math.max(0, Math.round(span));
  if (span < 0.9995) return `${Math.max(0, Math.round(span * 1000))} ms`;
  if (span < 59.95) return `${span.toFixed(1)} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor((whole % 86400) / 3600)} h`;
}

/** Formats a configured interval exactly, in the largest unit that divides it. */
export function formatInterval(intervalSeconds) {
  const units = Object.entries({ d: 86400, h: 3600, min: 60 });
  const [unit, unitSeconds] = units.find(([, length]) => intervalSeconds % length === 0) ?? ["s", 1];
  return `${count(intervalSeconds / unitSeconds)} ${unit}`;
}

/** How long a run or step took, or has taken so far. */
export const elapsed = (start, end) => duration((seconds(end) ?? Date.now() / 1000) - seconds(start));

export function cost(dollars) {
  if (dollars === null) return "unknown";
  if (dollars === 0) return "$0";
  const digits = dollars < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return dollars.toLocaleString("en-US", { style: "currency", currency: "USD", ...digits });
}

export function size(bytes) {
  if (bytes < 1000) return plural(bytes, "byte");
  return bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const UNITS = Object.entries({ day: 86400, hour: 3600, minute: 60 });

export function fromNow(time) {
  const gap = seconds(time) - Date.now() / 1000;
  const [unit, length] = UNITS.find(([, length]) => Math.abs(gap) >= length) ?? [];
  if (unit) return relative.format(Math.trunc(gap / length), unit);
  return gap > 5 ? "in under a minute" : "just now";
}
