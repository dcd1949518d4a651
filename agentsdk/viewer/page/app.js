// Chooses the view, and keeps the run up to date.

import { showCurves } from "./curves.js";
import { html, note, problem, show } from "./dom.js";
import { get, place } from "./link.js";
import { showRollouts } from "./list.js";

const POLL_MS = 2000;
const views = { curves: showCurves, rollouts: showRollouts, config: showConfig };
const element = (selector) => document.querySelector(selector);
const lastLink = {};
let run, lastAnswer;

function render() {
  if (!run) return;
  const { view } = place();
  const name = Object.hasOwn(views, view) ? view : run.kind === "train" ? "curves" : "rollouts";
  if (view === name) lastLink[name] = location.hash;
  Object.keys(views).forEach((other, i) => {
    element(`#${other}`).hidden = other !== name;
    const tab = element("nav").children[i];
    tab.classList.toggle("on", other === name);
    tab.hash = lastLink[other] ?? `#view=${other}`;
  });
  const main = element(`#${name}`);
  views[name](main, run).catch((error) => show(main, problem(error)));
}

async function showConfig(main, { config, resolved }) {
  const isSet = (key) => key.split(".").reduce((part, name) => part?.[name], config) !== undefined;
  const rows = Object.keys(resolved)
    .sort()
    .map((key) =>
      html(
        "tr",
        isSet(key) ? "set" : "",
        html("th", {}, key),
        html("td", {}, JSON.stringify(resolved[key])),
      ),
    );
  show(
    main,
    html(
      "section",
      "card",
      note("Values that were set are bold. The others are defaults."),
      html("table", {}, rows),
    ),
  );
}

function showHeader({ name, kind, config, resolved, steps, metrics_changed }) {
  document.title = `${name} · agentsdk`;
  show(element("h1"), name);
  const about = [config.model, config.agent].filter(Boolean).map((path) => path.split("/").at(-1));
  show(
    element("#about"),
    [...about, kind === "train" ? resolved["algorithm.name"] : kind].join(" · "),
  );
  const done =
    kind === "train"
      ? `step ${steps.at(-1) ?? 0} of ${resolved.steps}`
      : `${steps.length} stored chunks`;
  const updated = new Date(metrics_changed * 1000).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "short",
  });
  show(
    element("#progress"),
    html("span", { title: metrics_changed && `Last metrics: ${updated}` }, done),
  );
}

async function poll() {
  try {
    const latest = await get("run");
    showHeader(latest);
    if (JSON.stringify(latest) !== lastAnswer) {
      lastAnswer = JSON.stringify(latest);
      run = latest;
      render();
    }
  } catch (error) {
    const text = error instanceof TypeError ? "The viewer's server does not answer" : error.message;
    show(element("#progress"), html("span", "down", text));
  }
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", render);
poll();
