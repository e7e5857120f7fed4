// A run's server-sent events. EventSource cannot send a bearer token, so they are read with fetch.
import { send } from "./api.js";
import { sleep } from "./hooks.js";

const RECONNECT_MILLISECONDS = 1000;

async function* eventsIn(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = part.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

/** Gives each event once and in order, across lost connections, until `signal` aborts. */
export async function watch(run, onEvent, signal) {
  let last = 0;
  while (!signal.aborted) {
    // A browser keeps six connections to a server, so tabs out of view give theirs up.
    const hidden = new AbortController();
    const hide = () => hidden.abort();
    document.addEventListener("visibilitychange", hide);
    try {
      const options = { headers: { "last-event-id": last }, signal: AbortSignal.any([signal, hidden.signal]) };
      for await (const events of document.hidden ? [] : eventsIn(await send(["runs", run, "events"], options))) {
        events.forEach(onEvent);
        last = events.at(-1)?.id ?? last;
      }
    } catch {
      // Whoever watches also polls the run's record, and reports a lost server from that.
    }
    document.removeEventListener("visibilitychange", hide);
    await sleep(RECONNECT_MILLISECONDS, signal);
  }
}
