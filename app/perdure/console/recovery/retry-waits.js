// The steps of a run that have failed an attempt and wait for the next, as in a provider's outage.
import { parentPath } from "../run/steps.js";

export class RetryWaits {
  #waitsByPath = new Map();

  applyEvent({ type, node, time, text, data }) {
    if (!node || type === "progress" || type === "restart") return;
    if (type === "retry") {
      this.#waitsByPath.set(node, { path: node, errorType: data.type, message: text, retryTime: time + data.seconds });
      return;
    }
    // Each attempt starts its step again, so a start ends only the wait of the agent whose tool call it is.
    this.#waitsByPath.delete(type === "node_started" ? parentPath(node) : node);
  }

  /** Returns the waits of the steps that are still running. The records in `steps` can be ahead of the events. */
  listActive(steps) {
    return this.#waitsByPath.values().filter(({ path }) => steps.get(path)?.status === "running").toArray();
  }
}
