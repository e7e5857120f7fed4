// The small pieces that every page is made of.
import { getDenialReason } from "../lib/access.js";
import { capital, count, fromNow, seconds } from "../lib/format.js";
import { useTick } from "../lib/hooks.js";
import { toText } from "../lib/json.js";
import { classes, html, useEffect, useState } from "../lib/ui.js";
import ICONS from "../vendor/icons.js";
import { toast } from "./overlays.js";

export const Icon = ({ name, class: extra }) =>
  html`<svg class=${classes("icon", extra)} viewBox="0 0 24 24" aria-hidden="true" key=${name}>
    ${ICONS[name].map(([shape, attributes]) => html`<${shape} ...${attributes} />`)}
  </svg>`;

const STATUS_ICONS = {
  running: "loader-circle",
  waiting: "hand",
  interrupted: "circle-pause",
  paused: "circle-pause",
  completed: "circle-check",
  failed: "circle-x",
  cancelled: "ban",
  skipped: "circle-slash",
  uncertain: "triangle-exclamation-point",
  active: "circle-check",
  blocked: "hand",
  overdue: "triangle-exclamation-point",
  started: "circle-check",
  delivered: "circle-check",
  filtered: "circle-slash",
  obsolete: "circle-slash",
  handshake: "info",
  invalid: "circle-x",
  rejected: "ban",
  held: "triangle-exclamation-point",
};
const TYPE_ICONS = {
  llm: "sparkles",
  branch: "git-branch",
  merge: "git-merge",
  set: "braces",
  shell: "terminal",
  http: "globe",
  python: "code",
  approval: "hand",
  wait: "hourglass",
  map: "layers",
  loop: "repeat",
  flow: "workflow",
  sleep: "clock",
  fail: "octagon-x",
  tool: "wrench",
  builtin: "wrench",
  mcp: "wrench",
};

export const TypeIcon = ({ type }) => html`<${Icon} name=${TYPE_ICONS[type] ?? "box"} />`;

/** `type` is that of the step, if any: a `wait` node does not wait for a person. */
export const StatusIcon = ({ status, type }) =>
  html`<span class="status-icon" data-status=${status}>
    <${Icon} name=${status === "waiting" && type === "wait" ? "clock" : (STATUS_ICONS[status] ?? "circle-dashed")} class=${status === "running" && "spin"} />
  </span>`;

export const Status = ({ status, type }) =>
  html`<span class="status" data-status=${status}><${StatusIcon} status=${status} type=${type} />${capital(status)}</span>`;

/**
 * A busy button keeps the keyboard's focus, which a disabled one would lose.
 * With a `denialReason`, or a `requiredRole` that the token lacks, it is disabled, and pressing it shows the reason.
 */
export function Button({ icon, kind, busy, label, children, href, requiredRole, denialReason = requiredRole && getDenialReason(requiredRole), ...rest }) {
  const shared = { class: classes("button", kind, !children && "square"), "aria-label": label, title: label, ...rest };
  const content = html`${(busy || icon) && html`<${Icon} name=${busy ? "loader-circle" : icon} class=${busy && "spin"} />`}${children}`;
  if (denialReason) Object.assign(shared, { type: "button", disabled: false, "aria-disabled": true, title: denialReason, onClick: () => toast(denialReason) });
  if (href) return html`<a href=${href} ...${shared}>${content}</a>`;
  return html`<button type="button" aria-busy=${busy} ...${shared}>${content}</button>`;
}

export function CopyButton({ value, label = "Copy" }) {
  const [copied, setCopied] = useState(false);
  async function copy() {
    try {
      await navigator.clipboard.writeText(toText(value));
      setCopied(true);
      setTimeout(setCopied, 1500, false);
    } catch {
      toast("The browser allows copying only on HTTPS and on this computer's own address.");
    }
  }
  return html`<${Button} kind="quiet small" icon=${copied ? "check" : "copy"} label=${label} onClick=${copy} />`;
}

export function Time({ value }) {
  useTick(30_000);
  const date = new Date(seconds(value) * 1000);
  return html`<time datetime=${date.toISOString()} title=${date.toLocaleString()}>${fromNow(value)}</time>`;
}

export const Empty = ({ icon, title, children }) =>
  html`<div class="empty">
    <span class="tile"><${Icon} name=${icon} /></span>
    <h2>${title}</h2>
    ${children && html`<p>${children}</p>`}
  </div>`;

export const Notice = ({ status = "failed", title, children, action }) =>
  html`<div class="notice" data-status=${status} role=${status === "failed" ? "alert" : "status"}>
    <${Icon} name=${["completed", "uncertain", "paused"].includes(status) ? STATUS_ICONS[status] : "info"} />
    <div>${title && html`<strong>${title}</strong>`}${children && html`<div class="message">${children}</div>`}</div>
    ${action}
  </div>`;

export const Problem = ({ error }) => error && html`<${Notice}>${error.message}<//>`;

export const Spinner = () =>
  html`<div class="loading" role="status" aria-label="Loading"><${Icon} name="loader-circle" class="spin" /></div>`;

/** Shows `children(data)` once a `useLoad` has data, and its error beside whatever was loaded before. */
export function Loaded({ from: { data, error, reload }, children }) {
  const again = html`<${Button} kind="small" onClick=${reload}>Try again<//>`;
  return html`${error && html`<${Notice} action=${again}>${error.message}<//>`}
  ${data === undefined ? !error && html`<${Spinner} />` : children(data)}`;
}

/** Labelled figures. An entry whose value is null or false is left out. */
export const Facts = ({ facts }) =>
  html`<dl class="facts">
    ${Object.entries(facts)
      .filter(([, value]) => value || value === 0)
      .map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
  </dl>`;

export const Section = ({ title, actions, children }) =>
  html`<section class="section">
    <header><h3>${title}</h3>${actions}</header>
    ${children}
  </section>`;

/** Its content is built only once it is opened. It opens whenever `open` turns true. */
export function Fold({ title, open = false, children }) {
  const [shown, setShown] = useState(open);
  useEffect(() => void (open && setShown(true)), [open]);
  return html`<details class="fold" open=${shown} onToggle=${(event) => setShown(event.currentTarget.open)}>
    <summary><${Icon} name="chevron-right" />${title}</summary>
    ${shown && children}
  </details>`;
}

/** `tabs` is a list of `{id, name, count}`; one that is false is left out. */
export function Tabs({ tabs, current, onChange, label }) {
  const shown = tabs.filter(Boolean);
  function move(event) {
    const at = shown.findIndex((tab) => tab.id === current);
    const next = { ArrowRight: at + 1, ArrowLeft: at - 1 + shown.length, Home: 0, End: shown.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    onChange(shown[next % shown.length].id);
    event.currentTarget.children[next % shown.length].focus();
  }
  return html`<div class="tabs" role="tablist" aria-label=${label} onKeyDown=${move}>
    ${shown.map(
      ({ id, name, count: number }) =>
        html`<button key=${id} type="button" role="tab" aria-selected=${id === current} tabindex=${id === current ? 0 : -1} onClick=${() => onChange(id)}>
          ${name}${number > 0 && html`<span class="count">${count(number)}</span>`}
        </button>`,
    )}
  </div>`;
}

/** `options` is a list of `[value, text]`. */
export const Select = ({ options, value, onChange, label, ...rest }) =>
  html`<select aria-label=${label} value=${value ?? ""} onChange=${(event) => onChange(event.currentTarget.value)} ...${rest}>
    ${options.map(([each, text]) => html`<option key=${each} value=${each}>${text}</option>`)}
  </select>`;

/** A page with its heading. `trail` is a list of `[text, link]`; a page that `fills` the window scrolls in its panels. */
export function Page({ title, trail = [], beside, actions, fills, children }) {
  useEffect(() => {
    document.title = `${title} · Perdure`;
  }, [title]);
  return html`<div class=${classes("page", fills && "fills")}>
    <header class="page-head">
      <div class="page-title">
        ${trail.map(([text, link]) => html`<a href=${link}>${text}</a><${Icon} name="chevron-right" />`)}
        <h1>${title}</h1>
        ${beside}
      </div>
      <div class="actions">${actions}</div>
    </header>
    <div class="page-body">${children}</div>
  </div>`;
}
