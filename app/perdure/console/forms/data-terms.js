// The form for the `data` of an answer or an event.
import { isObject } from "../lib/json.js";

/** Returns the form for `data`: a field for each property of `schema`, or else one field called `name`. */
export function buildDataTerms(schema, name) {
  const flat = isObject(schema.properties) && Object.keys(schema.properties).length > 0;
  const form = { schema: flat ? schema : { properties: { [name]: schema }, required: [name] }, initial: {} };
  return { form, prefix: "data.", fields: (value) => ({ data: flat ? value : value[name] }) };
}
