// The filters, and the groups that pass them.

import { html, note, problem, show } from "./dom.js";
import { rolloutChip, showGroup } from "./group.js";
import { get, linkTo, linkWith, pick, place } from "./link.js";

const FILTERS = ["evaluation", "step", "role", "status", "min", "max", "text"];
const filters = html("form", { class: "filters", onsubmit: (event) => event.preventDefault() });
const list = html("div", "groups");
const detail = html("article", "detail");
const roles = new Set();
let listing; // {key, search, steps, groups, next, busy, error}

export async function showRollouts(main, run) {
  if (!main.contains(list)) show(main, html("aside", {}, filters, list), detail);
  const search = pick(place(), FILTERS);
  const steps = search.evaluation ? run.evaluations : run.steps;
  const waiting = listing?.groups.length === 0 && String(listing.steps) !== String(steps);
  if (linkTo(search) !== listing?.key || waiting) {
    listing = { key: linkTo(search), search, steps, groups: [], next: {} };
    list.scrollTop = 0;
    loadMore(run, listing);
  }
  showFilters(run);
  showList(run);
  await showGroup(detail, run);
}

async function loadMore(run, mine) {
  const before = mine.groups.length;
  mine.busy = true;
  try {
    // A search of many steps comes back in parts, some of them empty.
    while (mine === listing && mine.next && mine.groups.length === before) {
      showList(run);
      const page = await get("groups", { ...mine.search, ...mine.next });
      page.roles.forEach((role) => roles.add(role));
      mine.groups.push(...page.groups);
      mine.next = page.next;
    }
  } catch (error) {
    mine.error = error;
  }
  mine.busy = false;
  if (mine !== listing) return;
  showFilters(run);
  showList(run);
  const [first] = mine.groups;
  if (first && !place().group && !list.closest("[hidden]")) location.replace(linkToGroup(first));
}

function showFilters(run) {
  const now = place();
  const set = (name) => (event) => {
    const step = name === "evaluation" ? null : place().step;
    location.hash = linkTo({
      view: "rollouts",
      ...pick(place(), FILTERS),
      step,
      [name]: event.target.value,
    });
  };
  const select = (name, options) =>
    html(
      "select",
      { name, "aria-label": name, onchange: set(name) },
      options.map(([value, label = value]) =>
        html("option", { value, selected: String(value) === (now[name] ?? "") }, label),
      ),
    );
  const input = (name, type, placeholder) =>
    html("input", {
      name,
      type,
      placeholder,
      "aria-label": placeholder,
      step: "any",
      value: now[name],
      onchange: set(name),
    });
  const unit = run.kind === "train" ? "step" : "chunk";
  const steps = new Set([
    ...(now.evaluation ? run.evaluations : run.steps).toReversed(),
    now.step && Number(now.step),
  ]);
  const controls = [
    run.evaluations.length > 0 &&
      select("evaluation", [
        ["", "Training"],
        [1, "Evaluation"],
      ]),
    select("step", [
      ["", `All ${unit}s`],
      ...[...steps].filter(Number.isInteger).map((step) => [step, `${unit} ${step}`]),
    ]),
    select("role", [
      ["", "All roles"],
      ...[...new Set([...roles, now.role])]
        .filter(Boolean)
        .sort()
        .map((role) => [role]),
    ]),
    select("status", [["", "Any status"], ["ok"], ["empty"], ["failed"], ["timeout"]]),
    input("min", "number", "Reward ≥"),
    input("max", "number", "Reward ≤"),
    input("text", "search", "Search conversations and errors"),
  ].filter(Boolean);
  // The control in use is left alone, so that a new step does not take what is being typed.
  const active = filters.contains(document.activeElement) ? document.activeElement : null;
  const at = controls.findIndex(({ name }) => name === active?.name);
  if (at < 0 || filters.dataset.key !== listing.key) {
    filters.dataset.key = listing.key;
    show(filters, controls);
    controls[at]?.focus();
  } else {
    for (const other of [...filters.children]) if (other !== active) other.remove();
    active.before(...controls.slice(0, at));
    active.after(...controls.slice(at + 1));
  }
}

function showList(run) {
  const { groups, next, busy, error, search, steps } = listing;
  const newest = (search.evaluation ? run.evaluations : run.steps).at(-1);
  const refresh = () => {
    listing = undefined;
    showRollouts(list.closest("main"), run);
  };
  show(
    list,
    !search.step &&
      newest !== steps.at(-1) &&
      html("button", { onclick: refresh }, `Show step ${newest}`),
    groups.map(groupRow),
    error
      ? problem(error)
      : busy
        ? note(next.from_step == null ? "Loading…" : `Searching step ${next.from_step}…`)
        : next
          ? html("button", { onclick: () => loadMore(run, listing) }, "More groups")
          : !groups.length && note(steps.length ? "No rollout matches." : "No rollouts yet."),
  );
}

function groupRow(group) {
  const now = place();
  const on = now.group === group.group_id && now.at === String(group.step);
  const origin = [`step ${group.step}`, `row ${group.row}`, group.data_source]
    .filter(Boolean)
    .join(" · ");
  return html(
    "div",
    on ? "group on" : "group",
    html(
      "a",
      { href: linkToGroup(group) },
      html("small", {}, origin),
      html("span", "prompt", group.prompt || group.group_id),
    ),
    html(
      "div",
      "chips",
      group.rollouts.map((rollout) =>
        rolloutChip(rollout, group.rollouts, linkToGroup(group, rollout), on),
      ),
    ),
  );
}

function linkToGroup(group, rollout = group.rollouts.find(({ matches }) => matches)) {
  return linkWith({
    view: "rollouts",
    at: group.step,
    group: group.group_id,
    rollout: rollout.rollout_id,
    sample: null,
  });
}
