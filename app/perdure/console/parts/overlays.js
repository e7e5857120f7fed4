// Dialogs and passing messages.
import { createStore } from "../lib/store.js";
import { classes, html, useId, useLayoutEffect, useRef } from "../lib/ui.js";

const message = createStore(null);

export function toast(text) {
  const shown = { text };
  message.set(shown);
  setTimeout(() => message.get() === shown && message.set(null), 5000);
}

export function Toast() {
  const shown = message.use();
  return html`<div class="toasts" role="status">${shown && html`<div class="toast">${shown.text}</div>`}</div>`;
}

/** A modal dialog, open while it is rendered. The browser keeps focus inside it and closes it on Escape. */
export function Dialog({ title, onClose, wide, children }) {
  const ref = useRef();
  const heading = useId();
  useLayoutEffect(() => {
    const opener = document.activeElement;
    ref.current.showModal();
    return () => queueMicrotask(() => opener.focus());
  }, []);
  return html`<dialog ref=${ref} class=${classes(wide && "wide")} aria-labelledby=${heading} onClose=${onClose}>
    <h2 id=${heading}>${title}</h2>
    ${children}
  </dialog>`;
}
