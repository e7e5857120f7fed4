// A form's content. A draft has the shape of its value; what a person has not touched stays exactly as it came.
import { api } from "../lib/api.js";
import { isFile, isNumber, isObject, isText, parseExactJson, parseJson } from "../lib/json.js";

/** What a person has typed into a field, not yet parsed. */
export class Typed {
  constructor(text) {
    this.text = text;
  }
}

/** The draft of a list after an edit. Each of `items` is `{initial, draft}`, so removing one shifts no `initial`. */
export class EditedList {
  constructor(items) {
    this.items = items;
  }
}

export const getListItems = (draft) =>
  draft instanceof EditedList ? draft.items : (draft ?? []).map((value) => ({ initial: value, draft: value }));

export class FormError extends Error {
  constructor(fields) {
    super("Some fields need another look.");
    this.fields = fields;
  }
}

const LONGEST_LIST = 50;
const FITS = {
  text: isText,
  number: isNumber,
  boolean: (value) => typeof value === "boolean",
  choice: (value, schema) => schema.enum.some((option) => JSON.stringify(option) === JSON.stringify(value)),
  file: isFile,
  files: (value) => Array.isArray(value) && value.every(isFile),
  group: isObject,
  list: (value) => Array.isArray(value) && value.length <= LONGEST_LIST,
};

function declaredKind(schema) {
  const types = [schema.type].flat().filter((type) => type !== "null");
  const type = types.length === 1 ? types[0] : undefined;
  if (schema.enum) return "choice";
  if (type === "array" && isObject(schema.items)) {
    const inner = declaredKind(schema.items);
    return inner === "file" ? "files" : inner === "json" ? "json" : "list";
  }
  if (type === "object" && Object.keys(schema.properties ?? {}).length) return "group";
  return { file: "file", string: "text", integer: "number", number: "number", boolean: "boolean" }[type] ?? "json";
}

/** Whether a field is masked. A tool's argument has an `initial` value, which the approver must be able to read. */
export const isSecret = (schema, initial) => schema.secret === true && initial === undefined;

/** Returns `draft` without the values of the secret inputs of `form`. */
export const omitSecrets = (form, draft) =>
  Object.fromEntries(Object.entries(draft).filter(([name]) => !own(form.schema.properties, name)?.secret));

/** Which control edits a field. `initial` is its value before any edit; one that its control cannot hold is JSON. */
export function kindOf(schema, initial) {
  const kind = declaredKind(schema);
  if (isSecret(schema, initial) && !["text", "number"].includes(kind)) return (schema.type ?? "string") === "string" ? "text" : "json";
  if (initial === undefined || initial === null) return kind;
  if (!schema.type && !schema.enum) return ["text", "number", "boolean"].find((each) => FITS[each](initial)) ?? "json";
  return FITS[kind]?.(initial, schema) === false ? "json" : kind;
}

export const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);

/** A group's fields: those declared, then any others that its value has. */
export function fieldsOf(schema, initial) {
  const names = new Set([...Object.keys(schema.properties ?? {}), ...Object.keys(initial ?? {})]);
  return [...names].map((name) => {
    const declared = own(schema.properties, name);
    return { name, schema: isObject(declared) ? declared : {}, required: Boolean(schema.required?.includes(name)) };
  });
}

const hasFile = (schema) =>
  isObject(schema) && (schema.type === "file" || [schema.items, ...Object.values(schema.properties ?? {})].some(hasFile));

/** A flow's inputs as the schema of one form, and the defaults to fill it with. A file's default is the server's. */
export function inputsForm(inputs) {
  const entries = Object.entries(inputs);
  const required = entries.filter(([, schema]) => !("default" in schema)).map(([name]) => name);
  const filled = entries.filter(([, schema]) => (schema.default ?? null) !== null && !hasFile(schema) && !schema.secret);
  return {
    schema: { type: "object", properties: inputs, required },
    initial: Object.fromEntries(filled.map(([name, schema]) => [name, schema.default])),
  };
}

/** A textarea reports every line break as LF, so an edit would otherwise change all the lines of CRLF text. */
const restoreLineBreaks = (text, initial) =>
  isText(initial) && initial.includes("\r\n") && !/(?<!\r)\n/.test(initial) ? text.replaceAll("\n", "\r\n") : text;

function parse(kind, text, schema, initial) {
  if (text === "" && isSecret(schema, initial)) return undefined;
  if (kind === "text") return text === "" && schema.default === null ? undefined : restoreLineBreaks(text, initial);
  if (!text.trim()) return undefined;
  if (kind === "json") return parseExactJson(text);
  const plain = /^([+-]?)0*(\d+(?:\.\d+)?(?:e[+-]?\d+)?)$/i.exec(text.trim().replace(/^([+-]?)\./, "$10."));
  if (!plain || !Number.isFinite(Number(text))) throw new Error("Write a number, such as 12 or 0.5.");
  return parseJson(plain[1].replace("+", "") + plain[2]);
}

const uploads = new WeakMap();

async function gather(field, draft, initial, path, faults) {
  const { schema, required } = field;
  const kind = path.length ? kindOf(schema, initial) : "group";
  try {
    if (draft instanceof Typed) return parse(kind, draft.text, schema, initial);
    if (draft instanceof File) {
      if (schema.skipsUpload === true) return draft;
      if (!uploads.has(draft)) uploads.set(draft, await api.upload(draft));
      return uploads.get(draft);
    }
  } catch (error) {
    // The parser's message quotes the text.
    const detail = isSecret(schema, initial) ? "." : `: ${error.message}`;
    const message = error instanceof SyntaxError ? `This is not JSON${detail}` : error.message;
    faults.push({ field: path.join("."), message });
    return undefined;
  }
  if (draft === null || (draft === undefined && !required)) return draft;
  if (path.length && draft !== undefined && draft === initial) return draft;
  if (kind === "group") {
    const inner = fieldsOf(schema, initial).map(async (each) => [
      each.name,
      await gather(each, own(draft, each.name), own(initial, each.name), [...path, each.name], faults),
    ]);
    return Object.fromEntries((await Promise.all(inner)).filter(([, value]) => value !== undefined));
  }
  if (kind === "list" || kind === "files") {
    const item = { schema: schema.items, required: true };
    return Promise.all(getListItems(draft).map((each, at) => gather(item, each.draft, each.initial, [...path, at], faults)));
  }
  return draft ?? (kind === "boolean" ? false : undefined);
}

/** The value of a form, with its files uploaded. Whether it fits the schema is for the server to say. */
export async function valueOf({ schema, initial }, draft) {
  const faults = [];
  const value = await gather({ schema, required: true }, draft, initial, [], faults);
  if (faults.length) throw new FormError(faults);
  return value;
}
