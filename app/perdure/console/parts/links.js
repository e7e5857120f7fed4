// Links to the pages of runs, batches, triggers and deliveries. Each renders nothing without its id or name.
import { href } from "../lib/router.js";
import { html } from "../lib/ui.js";

const createIdLink = (section) => ({ id }) => id && html`<a class="mono" href=${href([section, id])}>${id}</a>`;

export const RunLink = createIdLink("runs");
export const BatchLink = createIdLink("batches");
export const DeliveryLink = createIdLink("deliveries");

export const TriggerLink = ({ flow, name, children, ...rest }) =>
  name && html`<a href=${href(["triggers", flow, name])} ...${rest}>${children ?? name}</a>`;
