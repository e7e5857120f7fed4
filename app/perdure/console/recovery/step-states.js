// The states of steps that the stored records imply but do not state.

/** Whether a person skipped `step`. Unlike a step that its condition skipped, it has outputs and an error. */
export const isSkippedAfterFailure = (step) => step.status === "skipped" && Boolean(step.error);

export const countCompletedIterations = (step) => step.children.filter((child) => child.state.status === "completed").length;

/** Returns the number of failed items in the latest attempt of `step`, or 0 if it is not a map. */
export function countFailedItems(step) {
  if (step.type !== "map") return 0;
  const getAttempt = (item) => Number(/^~(\d+)/.exec(item.name)?.[1] ?? 0);
  const latestAttempt = step.children.reduce((latest, item) => Math.max(latest, getAttempt(item)), 0);
  return step.children.filter((item) => getAttempt(item) === latestAttempt && item.state.status === "failed").length;
}

/** Returns the steps that a pause has stopped midway: those recorded as running, and their unfinished items or pass. */
export function listSuspendedSteps(steps) {
  const runningSteps = steps.all.values().filter((step) => step.status === "running");
  return runningSteps.flatMap((step) => [step, ...listUnfinishedIterations(step)]).toArray();
}

function listUnfinishedIterations(step) {
  if (step.type === "loop") return step.inOrder.slice(-1);
  if (step.type === "map") return step.children.filter((item) => item.status !== "completed");
  return [];
}

/** Marks each loop pass whose steps were all reused. Unlike a map's item, a pass has no record of its own. */
export function markReusedPasses(steps) {
  const passes = steps.all.values().filter((step) => step.index !== undefined && step.parent.type === "loop");
  for (const pass of passes) pass.reused = pass.children.length > 0 && pass.children.every((child) => child.reused);
}

/** Whether the finished `step` can run again under the same path, as it does when a paused run resumes. */
export const canRestart = (step) => step.status === "failed" || step.status === "uncertain";

/** Reopens `step` if it failed before `time`, at which it started again. */
export function reopenStep(step, time) {
  if (!step.finished || time <= step.finished || !canRestart(step)) return;
  Object.assign(step, { finished: null, error: null });
  step.startOver();
}
