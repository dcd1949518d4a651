// The settings of the runs: how they differ, what changed at a resume, and all of them.

import { card, html, note, show, table } from "./dom.js";
import { progress, swatch } from "./runs.js";

const text = (value) => (value === undefined ? "–" : JSON.stringify(value));
const keysOf = (settings) => [...new Set(settings.flatMap(Object.keys))].sort();
// A run of an earlier release lacks the keys that came later, and that is no difference.
const valuesOf = (key, settings) =>
  settings
    .filter((each) => key in each || key.startsWith("policies."))
    .map((each) => text(each[key]));
const differing = (settings) =>
  keysOf(settings).filter((key) => new Set(valuesOf(key, settings)).size > 1);
const heads = (runs) => ["", ...runs.map(({ name }, i) => swatch(name, i))];

export async function showSettings(main, runs) {
  const isSet = ({ config }, key) =>
    key.split(".").reduce((part, name) => part?.[name], config) !== undefined;
  const rows = keysOf(runs.map(({ resolved }) => resolved)).map((key) => [
    key,
    ...runs.map((run) => html(isSet(run, key) ? "b" : "span", {}, text(run.resolved[key]))),
  ]);
  show(
    main,
    differences(runs),
    runs.map(changes),
    card(
      "settings all",
      "All settings",
      note("Values that were set are bold. The others are defaults."),
      table(runs.length > 1 && heads(runs), rows),
    ),
  );
}

export function differences(runs) {
  if (runs.length < 2) return null;
  const settings = runs.map(({ resolved }) => resolved);
  const rows = differing(settings)
    .filter((key) => key !== "out")
    .map((key) => [key, ...settings.map((each) => text(each[key]))]);
  return card(
    "settings differences",
    rows.length ? "Settings that differ" : "These runs have the same settings",
    table(heads(runs), [["", ...runs.map((run) => [run.command, ", ", progress(run)])], ...rows]),
  );
}

// The resumes that changed more than the number of steps or the folder's place.
export function resumes({ history }) {
  return history.slice(1).flatMap((after, i) => {
    const [was, now] = [history[i], after].map((each) => ({
      ...each.fingerprints,
      ...each.resolved,
    }));
    const keys = differing([was, now]).filter((key) => !["steps", "out"].includes(key));
    const rows = keys.map((key) => [key, text(was[key]), text(now[key])]);
    return rows.length ? [{ step: after.from_step, rows }] : [];
  });
}

const changes = (run) =>
  resumes(run).map(({ step, rows }) =>
    card(
      "settings changes",
      `${run.name} was resumed with other settings`,
      table(["", `before step ${step}`, `from step ${step}`], rows),
    ),
  );
