// Tables that poll one page of a listing at a time.
import { api } from "../lib/api.js";
import { useLoad } from "../lib/hooks.js";
import { html } from "../lib/ui.js";
import { Loaded } from "./basics.js";
import { Table, usePages } from "./table.js";

const PAGE_SIZE = 50;
const POLL_INTERVAL_MILLISECONDS = 3000;

/** Returns the `loadPage` of a route that takes `offset` and responds with an array. */
export function createOffsetLoader(path) {
  return async (filter, cursor, signal) => {
    const offset = cursor ?? 0;
    const rows = await api.get(path, { ...filter, offset, limit: PAGE_SIZE + 1 }, signal);
    return { rows: rows.slice(0, PAGE_SIZE), next: rows.length > PAGE_SIZE ? offset + PAGE_SIZE : null };
  };
}

/** Returns the `loadPage` of the route `name`, which takes `before` and responds with `{[name]: rows, next}`. */
export function createCursorLoader(name) {
  return async (filter, cursor, signal) => {
    const page = await api.get([name], { ...filter, before: cursor, limit: PAGE_SIZE }, signal);
    return { rows: page[name], next: page.next };
  };
}

/** `empty` replaces a table that has no rows. A change of `version` reloads the page. Other props are `Table`'s. */
export function PagedTable({ loadPage, filter = {}, version, empty, ...tableProps }) {
  const { cursor, controls } = usePages(filter);
  const page = useLoad((signal) => loadPage(filter, cursor, signal), [filter, cursor], { every: POLL_INTERVAL_MILLISECONDS, version });
  const renderPage = ({ rows, next }) => html`${rows.length ? html`<${Table} ...${tableProps} rows=${rows} />` : empty}${controls(next)}`;
  return html`<${Loaded} from=${page}>${renderPage}<//>`;
}
