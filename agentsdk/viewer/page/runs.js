// What the other modules ask of a run, as the route api/run describes it.

import { html } from "./dom.js";
import { ago } from "./numbers.js";

export const colour = (i) => ({ "--series": `var(--series-${i % 8})` });
export const swatch = (label, i) => html("span", { class: "swatch", style: colour(i) }, label);

// The chunks of `rollout` and `eval` are numbered as steps, but they are one result.
export const hasSteps = (run) => run.kind === "train";

// When each step was stored.
export const written = (run, evaluation) =>
  run.written[evaluation && hasSteps(run) ? "evaluations" : "steps"];

export const settingsAt = (run, step) =>
  run.history.findLast(({ from_step }) => from_step <= Math.max(step, 1)).resolved;

export function progress(run) {
  const step = run.steps.at(-1);
  const done = hasSteps(run)
    ? `step ${step ?? 0} of ${run.resolved.steps}`
    : run.metrics_changed
      ? "finished"
      : "not finished";
  const time = written(run)[step];
  if (!time) return done;
  const title = new Date(time * 1000).toLocaleString();
  return html("span", { title }, `${done} · stored ${ago(time)}`);
}
