// What this browser remembers: the token and the theme.
import { createStore } from "./store.js";

const TOKEN = "perdure.token";
const THEME = "perdure.theme";

export const session = createStore({ token: localStorage.getItem(TOKEN) });

export function signIn(token) {
  localStorage.setItem(TOKEN, token);
  session.set({ token });
}

export function signOut(reason) {
  localStorage.removeItem(TOKEN);
  session.set({ token: null, reason });
}

/** Applies a sign-in or sign-out from another tab, and returns the current token. */
export function syncToken() {
  const token = localStorage.getItem(TOKEN);
  if (token !== session.get().token) session.set({ token });
  return token;
}

// A frozen tab, or a page in the back/forward cache, gets no storage event.
addEventListener("storage", syncToken);
addEventListener("pageshow", syncToken);
document.addEventListener("visibilitychange", syncToken);

/** The token in a sign-in link. It is in the fragment, which browsers send to no server. */
export function tokenInLink(link) {
  const found = /#token=([^&\s]+)/.exec(link)?.[1];
  return found && new URLSearchParams(`token=${found.replaceAll("+", "%2B")}`).get("token");
}

const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
export const theme = createStore(localStorage.getItem(THEME) ?? systemTheme);
document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";

export function switchTheme() {
  const next = theme.get() === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, next);
  document.documentElement.dataset.theme = next;
  theme.set(next);
}
