// Chooses the view, and keeps the runs up to date.

import { showCurves } from "./curves.js";
import { html, problem, show } from "./dom.js";
import { get, place } from "./link.js";
import { showRollouts } from "./list.js";
import { hasSteps, progress } from "./runs.js";
import { showSettings } from "./settings.js";

const POLL_MS = 2000;
const views = { curves: showCurves, rollouts: showRollouts, config: showSettings };
const element = (selector) => document.querySelector(selector);
const lastLink = {};
let runs, lastAnswer;

// The one whose rollouts are shown.
const chosen = () => runs.find(({ name }) => name === place().run) ?? runs[0];

function currentView() {
  const { view } = place();
  if (Object.hasOwn(views, view)) return view;
  return runs.length > 1 || runs[0].kind !== "rollout" ? "curves" : "rollouts";
}

function render() {
  if (!runs) return;
  const name = currentView();
  if (place().view === name) lastLink[name] = location.hash;
  Object.keys(views).forEach((other, i) => {
    element(`#${other}`).hidden = other !== name;
    const tab = element("nav").children[i];
    tab.classList.toggle("on", other === name);
    tab.hash = lastLink[other] ?? `#view=${other}`;
  });
  showHeader();
  const main = element(`#${name}`);
  views[name](main, runs, chosen()).catch((error) => show(main, problem(error)));
}

function showHeader() {
  const run = chosen();
  const all = runs.length > 1 && currentView() !== "rollouts";
  const title = all ? `${runs.length} runs` : run.name;
  document.title = `${title} · agentsdk`;
  show(element("h1"), title);
  show(element("nav a"), runs.some(hasSteps) ? "Curves" : "Results");
  const about = [run.config.model, run.command !== "sft" && run.config.agent]
    .filter(Boolean)
    .map((path) => path.split("/").at(-1));
  about.push(run.command === "train" ? run.resolved["algorithm.name"] : run.command);
  show(element("#about"), !all && about.join(" · "));
  show(element("#progress"), !all && progress(run));
}

async function poll() {
  try {
    const names = await get("runs");
    runs = await Promise.all(names.map((run) => get("run", { run })));
    const answer = JSON.stringify(runs) + new Date().getMinutes(); // the page tells ages in minutes
    if (answer === lastAnswer) showHeader();
    else render();
    lastAnswer = answer;
  } catch (error) {
    const text = error instanceof TypeError ? "The viewer's server does not answer" : error.message;
    show(element("#progress"), html("span", "down", text));
  }
  setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", render);
poll();
