// The frame around every page, and the keys that work anywhere.
import { caller } from "../lib/access.js";
import { api } from "../lib/api.js";
import { go, href } from "../lib/router.js";
import { signOut, switchTheme, theme } from "../lib/session.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Button, Icon } from "./basics.js";
import { Dialog, Toast } from "./overlays.js";

const SECTIONS = [
  { id: "flows", name: "Flows", icon: "workflow" },
  { id: "chat", name: "Chat", icon: "message-square" },
  { id: "runs", name: "Runs", icon: "activity" },
  { id: "inbox", name: "Inbox", icon: "inbox" },
  { id: "batches", name: "Batches", icon: "table" },
  { id: "triggers", name: "Triggers", icon: "zap" },
  { id: "settings", name: "Settings", icon: "settings" },
];
const KEYS = [
  ...SECTIONS.map(({ id, name }) => [["g", id[0]], `Go to ${name}`]),
  [["←", "↑", "→", "↓"], "Move in a graph, a timeline or tabs"],
  [["+", "-"], "Zoom a graph"],
  [["Ctrl", "Enter"], "Send the form that you are in"],
  [["?"], "Show these keys"],
];

function useShortcuts(showHelp) {
  useEffect(() => {
    let previous;
    function press({ key, target, ctrlKey, metaKey, altKey }) {
      if (ctrlKey || metaKey || altKey || target.closest("input, textarea, select, dialog")) return;
      const section = previous === "g" && SECTIONS.find(({ id }) => id[0] === key);
      if (section) go([section.id]);
      if (key === "?") showHelp(true);
      previous = key;
    }
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  }, []);
}

const Help = ({ onClose }) =>
  html`<${Dialog} title="Keys" onClose=${onClose}>
    <div class="stack">
      ${KEYS.map(([keys, meaning]) => html`<div class="actions"><span class="grow">${meaning}</span>${keys.map((key) => html`<kbd>${key}</kbd>`)}</div>`)}
      <div class="actions end"><${Button} onClick=${onClose}>Close<//></div>
    </div>
  <//>`;

/** The server expires Temporal UI's cookie, which scripts cannot reach. Signing out does not wait for its response. */
function signOutEverywhere() {
  api.delete(["session"]).catch(() => {});
  signOut();
}

/** `place` names the page; when it changes, focus moves to the new page as it would on a full load. */
export function Shell({ section, place, counts, children }) {
  const main = useRef();
  const [helping, setHelping] = useState(false);
  const dark = theme.use() === "dark";
  useShortcuts(setHelping);
  useLayoutEffect(() => {
    main.current.focus();
    main.current.scrollTo(0, 0);
  }, [place]);
  return html`<div class="shell">
    <nav class="sidebar" aria-label="Sections">
      <${Button} class="button skip" onClick=${() => main.current.focus()}>Skip to the page<//>
      <div class="brand"><img src="logo.svg" width="24" height="24" alt="" /><span>Perdure</span></div>
      ${SECTIONS.map(
        ({ id, name, icon }) =>
          html`<a class="nav-link" href=${href([id])} title=${name} aria-current=${id === section ? "page" : undefined}>
            <${Icon} name=${icon} /><span class="nav-name">${name}</span>
            ${counts[id] > 0 && html`<span class="count">${counts[id] > 99 ? "99+" : counts[id]}</span>`}
          </a>`,
      )}
      <div class="caller roomy" role="group" aria-label="Signed in as" title=${caller.get().name}>
        <${Icon} name="user" /><strong>${caller.get().name}</strong><span class="tag">${caller.get().role}</span>
      </div>
      <footer>
        <${Button} kind="quiet" icon=${dark ? "sun" : "moon"} label=${dark ? "Use the light theme" : "Use the dark theme"} onClick=${switchTheme} />
        <${Button} kind="quiet roomy" icon="keyboard" label="Keys" onClick=${() => setHelping(true)} />
        <${Button} kind="quiet roomy" icon="braces" label="API reference" href="docs/" target="_blank" />
        <${Button} kind="quiet" icon="log-out" label="Sign out" onClick=${signOutEverywhere} />
      </footer>
    </nav>
    <main ref=${main} tabindex="-1">${children}</main>
    ${helping && html`<${Help} onClose=${() => setHelping(false)} />`}
    <${Toast} />
  </div>`;
}
