import { useAction } from "../lib/hooks.js";
import { html, useState } from "../lib/ui.js";
import { Button } from "../parts/basics.js";
import { Dialog } from "../parts/overlays.js";
import { valueOf } from "./draft.js";
import { Form } from "./form.js";

const NO_FIELDS = { schema: {}, initial: {} };

/** Asks before `act(value)`, with the fields of `form` if it has any. It closes on success, unless it `stays`. */
export function Ask({ title, form = NO_FIELDS, prefix, verb, kind = "primary", act, stays, onClose, wide, children }) {
  const [draft, setDraft] = useState(form.initial);
  const action = useAction(async () => {
    await act(await valueOf(form, draft));
    if (!stays) onClose();
  });
  return html`<${Dialog} title=${title} onClose=${onClose} wide=${wide}>
    <div class="stack">
      ${children}
      <${Form} form=${form} draft=${draft} prefix=${prefix} error=${action.error} onChange=${setDraft} onSubmit=${action.run}>
        <div class="actions end">
          <${Button} onClick=${onClose}>Go back<//>
          <${Button} type="submit" kind=${kind} busy=${action.busy}>${verb}<//>
        </div>
      <//>
    </div>
  <//>`;
}
