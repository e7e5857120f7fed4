// The HTTP API. Paths are relative, so the console also works under a proxy's prefix.
import { capital } from "./format.js";
import { parseResponse } from "./json.js";
import { queryText } from "./router.js";
import { signOut, syncToken } from "./session.js";

/** `fields` holds what was wrong with each field of the request. `status` is 0 when nothing answered. */
export class ApiError extends Error {
  constructor(status, message, fields = []) {
    super(message);
    Object.assign(this, { status, fields });
  }
}

/** `parts` of the path are escaped. Gives the response, or throws ApiError. */
export async function send(parts, { query, headers, token = syncToken(), ...options } = {}) {
  const url = `api/${parts.map(encodeURIComponent).join("/")}${queryText(query)}`;
  let response;
  try {
    response = await fetch(url, { ...options, headers: { ...headers, authorization: `Bearer ${token}` } });
  } catch {
    throw new ApiError(0, "The server did not answer. Is it still running?");
  }
  if (response.ok) return response;
  if (response.status === 401 && token && token === syncToken()) signOut("The server did not accept that token.");
  const { error } = await response.json().catch(() => ({}));
  const fields = error?.faults?.filter((fault) => !fault.file).map((fault) => ({ ...fault, message: capital(fault.message) }));
  throw new ApiError(response.status, error?.message ?? `The server answered ${response.status}.`, fields);
}

async function read(parts, options) {
  const text = await (await send(parts, options)).text();
  return text ? parseResponse(text) : null;
}

const write = (method) => (parts, body = {}, headers = {}) =>
  read(parts, { method, body: JSON.stringify(body), headers: { ...headers, "content-type": "application/json" } });

export const api = {
  get: (parts, query, signal) => read(parts, { query, signal }),
  post: write("POST"),
  put: write("PUT"),
  delete: (parts) => read(parts, { method: "DELETE" }),
  upload: (file) => read(["files"], { method: "POST", query: { name: file.name }, body: file }),
  blob: async (parts, query) => (await send(parts, { query })).blob(),
  file: (file) => api.blob(["files", file.sha256]),
};

/** An id like the server's own, made here so that a form sent again after a lost answer starts nothing twice. */
export function newId() {
  const time = new Date().toISOString().slice(2, 19).replace(/[-:]/g, "").replace("T", "-");
  const random = Array.from(crypto.getRandomValues(new Uint8Array(5)), (byte) => byte.toString(16).padStart(2, "0"));
  return `${time}-${random.join("")}`;
}
