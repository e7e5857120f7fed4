// Routes live in the fragment, as in `#/runs/ID?node=classify`, so the server needs to know none of them.
import { signIn, tokenInLink } from "./session.js";
import { createStore } from "./store.js";

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}

function read() {
  const token = tokenInLink(location.hash);
  if (token) {
    signIn(token);
    history.replaceState(null, "", "#/flows");
  }
  const [path, query] = location.hash.slice(1).split("?");
  return { parts: path.split("/").filter(Boolean).map(decode), query: Object.fromEntries(new URLSearchParams(query)) };
}

export const route = createStore(read());
addEventListener("hashchange", () => route.set(read()));

/** `?a=1&b=2`, leaving out what is empty. */
export function queryText(query = {}) {
  const text = new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== "")).toString();
  return text && `?${text}`;
}

export const href = (parts, query) => `#/${parts.map(encodeURIComponent).join("/")}${queryText(query)}`;

export function go(parts, query) {
  location.hash = href(parts, query);
}

/** Change the query without adding a step for the Back button. */
export function setQuery(changes) {
  const { parts, query } = route.get();
  history.replaceState(null, "", href(parts, { ...query, ...changes }));
  route.set(read());
}
