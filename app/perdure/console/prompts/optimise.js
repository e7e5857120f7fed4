// A model proposes a better prompt. Nothing changes until a person has seen the difference and the cost.
import { Ask } from "../forms/dialog.js";
import { api } from "../lib/api.js";
import { cost, count } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Button, Facts, Notice } from "../parts/basics.js";
import { Dialog } from "../parts/overlays.js";
import { Difference } from "./difference.js";

const FORM = {
  schema: {
    properties: {
      goal: { type: "string", title: "Goal", examples: ["Shorter answers, in the customer's language"] },
      table: {
        type: "file",
        title: "Examples",
        description:
          "A table with a column for each value that the node reads, and one named “expected”. Several rewrites are then tried on it, and one is offered only if it scores higher.",
      },
    },
  },
  initial: {},
};

function Offer({ at, offer: { original, text, notes, usage, trials }, onChange, onClose }) {
  const scores = trials.map((trial, place) => [
    place ? `Candidate ${place}${trial.text === text ? " (offered)" : ""}` : "Present prompt",
    `${count(trial.correct)} of ${count(trial.rows)} right`,
  ]);
  const facts = html`<${Facts} facts=${{ "Finding it cost": cost(usage.cost), Tokens: count(usage.total_tokens), ...Object.fromEntries(scores) }} />`;
  if (text === null) {
    return html`<${Dialog} title="Keep the present prompt" onClose=${onClose}>
      <div class="stack">
        <${Notice} status="completed">No rewrite did better.<//>${facts}
        <div class="actions end"><${Button} onClick=${onClose}>Close<//></div>
      </div>
    <//>`;
  }
  const accept = () => api.put(at, { text, replacing: original, description: "Optimised" }).then(onChange);
  return html`<${Ask} wide title="Accept this rewrite?" verb="Accept" act=${accept} onClose=${onClose}>
    ${facts}<${Difference} before=${original} after=${text} />${notes && html`<p class="plain muted">${notes}</p>`}
  <//>`;
}

export function Optimise({ at, onChange, onClose }) {
  const [offer, setOffer] = useState();
  if (offer) return html`<${Offer} at=${at} offer=${offer} onChange=${onChange} onClose=${onClose} />`;
  return html`<${Ask} wide stays title="Optimise ${at.at(-1)}" form=${FORM} verb="Propose a rewrite" act=${(body) => api.post([...at, "optimise"], body).then(setOffer)} onClose=${onClose}>
    <p>The node's model rewrites the prompt and keeps every variable. This spends tokens, and changes nothing until you accept.</p>
  <//>`;
}
