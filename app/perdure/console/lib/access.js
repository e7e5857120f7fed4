// What the signed-in token may do. The server enforces the same rules, so this only decides what the console offers.
import { createStore } from "./store.js";

/** Each role may do everything that the earlier ones may. */
export const ROLES = ["viewer", "approver", "operator", "editor"];

/** The response of `GET /api/session`. It is set before any page renders. */
export const caller = createStore(null);

/** Returns why the token may not act as `role`, or as `role` of all flows if `allFlows` is set; undefined if it may. */
export function getDenialReason(role, { allFlows = false } = {}) {
  const { name, role: ownRole, flows } = caller.get();
  if (ROLES.indexOf(ownRole) < ROLES.indexOf(role)) return `This needs the ${role} role, and ${name} has the ${ownRole} role.`;
  if (allFlows && flows) return `This needs access to all flows, and ${name} is limited to ${flows.join(", ")}.`;
  return undefined;
}
