// The metrics: the charts that every run is read by, then one for each other name.

import { chart } from "./chart.js";
import { html, note, number, show, sign, signed } from "./dom.js";
import { get, linkTo } from "./link.js";

const CHARTS = [
  ["Reward", /^reward\/(mean)$/, "The mean reward of a step's rollouts"],
  ["Reward by role", /^reward\/role\/(.+)/],
  ["Reward by component", /^reward\/component\/(.+)/],
  ["Evaluation", /^eval\/(reward)$/, "The band is one standard error"],
  ["Evaluation: pass@k", /^eval\/(pass@.+)/],
  ["Evaluation by role", /^eval\/role\/(.+)/],
  ["Evaluation by source", /^eval\/source\/(.+)/],
  [
    "KL",
    /^(?:actor\/|policies\/(?=.+\/actor\/))(.*\b(?:ppo_)?kl)$/,
    "kl: from the reference model. ppo_kl: from the policy before the update",
  ],
  [
    "Logprob gap",
    /^(?:rollout\/|policies\/)(.*\blogprob_gap)$/,
    "Between the engine and the trainer",
  ],
  ["Reply length", /^rollout\/(reply_tokens)$/],
  ["Failed or cut short, in rollouts", /^rollout\/(failed|timeout|empty|truncated)$/],
  ["Where the time goes, in seconds", /^time\/(?!step$)(.+)/],
];
const TILES = [
  ["Reward", "reward/mean"],
  ["Evaluation", "eval/reward"],
  ["Logprob gap", "rollout/logprob_gap"],
  ["Reply tokens", "rollout/reply_tokens"],
  ["Seconds a step", "time/step"],
];
let loaded = {};

export async function showCurves(main, run) {
  if (loaded.at !== run.metrics_changed)
    loaded = { at: run.metrics_changed, lines: await get("metrics") };
  const curves = byName(loaded.lines);
  if (!curves.size)
    return show(main, note("No metrics yet. They will appear here as steps finish."));

  const others = new Set(curves.keys());
  const mainCharts = CHARTS.flatMap(([title, pattern, hint]) => {
    const names = [...curves.keys()].filter((name) => pattern.test(name));
    names.forEach((name) => others.delete(name));
    const series = names.map((name) => ({
      label: name.match(pattern)[1],
      points: curves.get(name),
      spread: spreadOf(name, curves),
    }));
    const stacked = names[0]?.startsWith("time/") && series.some(({ points }) => points.length > 1);
    return names.length ? [chart({ title, hint, series, stacked, open: opener(names[0]) })] : [];
  });
  others.delete("eval/stderr");
  const otherCharts = [...others]
    .sort()
    .map((name) =>
      chart({
        title: name,
        series: [{ label: "value", points: curves.get(name) }],
        open: opener(name),
      }),
    );
  const scrolled = main.scrollTop;
  show(
    main,
    html(
      "div",
      "tiles",
      TILES.filter(([, name]) => curves.has(name)).map(([title, name]) =>
        tile(title, name, curves.get(name)),
      ),
    ),
    notFinite(loaded.lines),
    html("div", "charts", mainCharts),
    note(
      "Click a chart to open the rollouts of that step. A long curve is drawn faintly, behind its running mean.",
    ),
    others.size > 0 && [html("h2", {}, "Other metrics"), html("div", "charts small", otherCharts)],
  );
  main.scrollTop = scrolled;
}

function byName(lines) {
  const curves = new Map();
  for (const { step, ...values } of lines.toSorted((a, b) => a.step - b.step)) {
    for (const [name, value] of Object.entries(values)) {
      if (typeof value !== "number") continue;
      if (!curves.has(name)) curves.set(name, []);
      curves.get(name).push([step, value]);
    }
  }
  return curves;
}

// A curve has no point for such a value, and would hide it.
function notFinite(lines) {
  const found = lines.flatMap((line) =>
    Object.keys(line)
      .filter((name) => line[name] === null)
      .map((name) => `${name} at step ${line.step}`),
  );
  const more = found.length > 3 ? `, and ${found.length - 3} more` : "";
  return (
    found.length > 0 &&
    html("p", "card warning", `Not finite: ${found.slice(0, 3).join(", ")}${more}.`)
  );
}

const spreadOf = (name, curves) =>
  name === "eval/reward" ? new Map(curves.get("eval/stderr")) : undefined;

const opener = (name) => (step) => {
  location.hash = linkTo({
    view: "rollouts",
    evaluation: name.startsWith("eval/") ? 1 : null,
    step,
  });
};

function tile(title, name, points) {
  const [[firstStep, first], [lastStep, last]] = [points[0], points.at(-1)];
  const change = html(
    "span",
    name.includes("reward") ? sign(last - first) : "",
    signed(last - first),
  );
  const detail = points.length > 1 ? [change, ` since step ${firstStep}`] : `at step ${lastStep}`;
  return html(
    "section",
    "card tile",
    html("h3", {}, title),
    html("b", {}, number(last)),
    html("small", {}, detail),
  );
}
