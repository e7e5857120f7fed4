// JSON that keeps the digits of large integers. Rounding an id in a tool's arguments would change what is approved.

const keepDigits = (_, value, context) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
    ? JSON.rawJSON(context.source)
    : value;

export const parseJson = (text) => JSON.parse(text, /\d{16}/.test(text) ? keepDigits : undefined);

const keepSource = (_, value, context) =>
  typeof value === "number" && context && String(value) !== context.source ? JSON.rawJSON(context.source) : value;

/** Parses JSON whose numbers are sent back as they were written, so that `5.0` does not become the integer `5`. */
export const parseExactJson = (text) => JSON.parse(text, keepSource);

const findRequests = (body) => [body?.requests ?? body].flat().filter((each) => each?.kind && each.arguments);

/** Parses an API response. The `arguments` of its requests are parsed exactly, because an edit sends them all back. */
export function parseResponse(text) {
  const body = parseJson(text);
  const requests = findRequests(body);
  const exactRequests = requests.length ? findRequests(parseExactJson(text)) : [];
  for (const [index, request] of requests.entries()) request.arguments = exactRequests[index].arguments;
  return body;
}

export const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !isNumber(value);

/** An object with any further key is not drawn as a file, which would hide that key. */
export const isFile = (value) =>
  isObject(value) && /^[0-9a-f]{64}$/.test(value.sha256) && [value.name, value.media_type].every(isText) &&
  isNumber(value.size) && Object.keys(value).length === 4;

export const isText = (value) => typeof value === "string";

export const toText = (value) => (isText(value) ? value : JSON.stringify(value, null, 2));
