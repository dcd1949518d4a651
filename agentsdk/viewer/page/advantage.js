// Why a sample got its advantage. Every figure is a stored one.

import { scale } from "./chart.js";
import { count, html, note, number, sign, signed, svg } from "./dom.js";
import { linkWith } from "./link.js";

export function explain(sample, rollout, group, run) {
  const rewards = Object.entries(sample.rewards)
    .map(([name, value]) => `${name} ${number(value)}`)
    .join(", ");
  const names = Object.keys(sample.baselines);
  const heading = html(
    "h3",
    {},
    "Advantage",
    html("b", sign(sample.advantage), sample.advantage == null ? "none" : signed(sample.advantage)),
  );
  return html(
    "section",
    "card why",
    heading,
    rewards ? note(`This chat scored ${rewards}.`) : null,
    sample.advantage == null
      ? note(whyNone(sample, rollout, run))
      : [
          html("p", {}, derivation(sample, run.resolved)),
          html("h4", {}, "Weight in the loss"),
          html("p", {}, weight(sample)),
          names.map((name) => comparison(name, sample, group)),
        ],
  );
}

function whyNone(sample, rollout, run) {
  if (rollout.evaluation) return "An evaluation is not trained on.";
  if (run.kind !== "train") return "This run does not train.";
  if (!sample.train) return "This chat is not trained.";
  if (sample.reward == null && rollout.status !== "ok")
    return `Its rollout ended as ${rollout.status}, so it is left out of the baseline and the loss.`;
  if (sample.reward == null)
    return "Its reward is absent, so it is left out of the baseline and the loss.";
  if (run.resolved["rollout.refills"])
    return "It was left out of the update, as a group with no signal is when it is replaced.";
  return "It was left out of the update.";
}

// A formula is shown only if it gives the stored advantage: the estimator may be the user's own.
function derivation({ advantage, baselines }, config) {
  const { total } = baselines;
  const gives = (value) => Math.abs(value - advantage) <= 1e-6 * (1 + Math.abs(advantage));
  const formula = (text) => html("code", {}, `${text} = ${signed(advantage)}`);
  if (total) {
    const { reward, mean, std, rollouts } = total;
    const gap = `${number(reward)} − ${mean < 0 ? `(${number(mean)})` : number(mean)}`;
    if (std === 0 && advantage === 0)
      return rollouts > 1
        ? "All the chats that it was compared with scored the same, so there is nothing to learn from it."
        : "No other rollout had a chat to compare it with.";
    if (gives((reward - mean) / (std + 1e-6)))
      return ["Reward minus baseline, over the spread:", formula(`(${gap}) / ${number(std)}`)];
    if (gives(reward - mean)) return ["Reward minus baseline:", formula(gap)];
    if (gives(((reward - mean) * rollouts) / (rollouts - 1)))
      return [
        "Reward minus the mean of the other rollouts:",
        formula(`(${gap}) × ${rollouts}/${rollouts - 1}`),
      ];
  } else if (config["algorithm.name"] === "gdpo") {
    const terms = Object.entries(baselines).map(
      ([name, { reward, mean, std }]) =>
        `${signed(((config["algorithm.reward_weights"][name] ?? 1) * (reward - mean)) / (std + 1e-6))} ${name}`,
    );
    return [
      "Each component is normalised alone and weighted. Their sum is then whitened over the step's batch:",
      html("code", {}, `${terms.join(", ")} → ${signed(advantage)}`),
    ];
  }
  return `Given by the estimator ${config["algorithm.name"]}.`;
}

function comparison(name, sample, group) {
  const baseline = sample.baselines[name];
  const peers = peersOf(name, sample, group);
  const rows = peers.map(({ other, place, href, reward, share, own }) =>
    html(
      "tr",
      own ? "own" : "",
      html("td", {}, html("a", { href }, `rollout ${place}`), ` ${other.role}`),
      html("td", {}, number(reward)),
      html("td", {}, `1/${share}`),
      html("td", sign(other.advantage), signed(other.advantage)),
    ),
  );
  const head = html(
    "tr",
    {},
    ["chat", "reward", "share", "advantage"].map((title) => html("th", {}, title)),
  );
  const pool = `${count(peers.length, "chat")} (${baseline.pool}) in ${count(baseline.rollouts, "rollout")}`;
  return html(
    "div",
    "comparison",
    html("h4", {}, name === "total" ? "Compared with" : `Compared on ${name}`),
    strip(baseline, peers),
    html(
      "details",
      { open: Object.keys(sample.baselines).length === 1 && peers.length <= 16 },
      html("summary", {}, pool),
      html("table", {}, head, rows),
    ),
  );
}

// The chats behind a baseline. Each rollout counts once, and its chats split that share.
function peersOf(name, sample, group) {
  const { pool, rollouts } = sample.baselines[name];
  return group.flatMap((rollout, i) => {
    const pooled = rollout.samples.filter(
      (other) => other.baselines[name]?.pool === pool && other.policy === sample.policy,
    );
    const chats = pooled.filter(
      (other) => other === pooled.find(({ chat_id }) => chat_id === other.chat_id),
    );
    return chats.map((other) => ({
      other,
      place: i + 1,
      href: linkWith({ rollout: rollout.rollout_id, sample: rollout.samples.indexOf(other) }),
      reward: other.baselines[name].reward,
      share: rollouts * chats.length,
      own: other.rollout_id === sample.rollout_id && other.chat_id === sample.chat_id,
    }));
  });
}

// The rewards on a line, stacked where they are close, with the baseline and one spread each way.
function strip({ mean, std }, peers) {
  const ends = [mean - std, mean + std, ...peers.map(({ reward }) => reward)];
  const x = scale(Math.min(...ends), Math.max(...ends), 10, 270);
  const piles = new Map();
  const levels = peers.map(({ reward }) => {
    const pile = Math.round(x(reward) / 9);
    return piles.set(pile, (piles.get(pile) ?? -1) + 1).get(pile);
  });
  const rise = Math.min(9, 30 / Math.max(1, ...levels));
  const dots = peers.map(({ reward, own, href, place }, i) =>
    svg(
      "a",
      { href },
      svg(
        "circle",
        { cx: x(reward), cy: 38 - levels[i] * rise, r: own ? 5 : 3.5, class: own ? "own" : "" },
        svg("title", {}, `rollout ${place}: ${number(reward)}`),
      ),
    ),
  );
  return svg(
    "svg",
    { class: "strip", viewBox: "0 0 280 64" },
    svg("rect", { x: x(mean - std), width: x(mean + std) - x(mean - std), y: 2, height: 44 }),
    svg("line", { x1: 0, x2: 280, y1: 46, y2: 46 }),
    svg("line", { class: "mean", x1: x(mean), x2: x(mean), y1: 2, y2: 50 }),
    dots.filter((_, i) => !peers[i].own),
    dots.filter((_, i) => peers[i].own),
    svg(
      "text",
      { x: Math.min(195, Math.max(85, x(mean))), y: 62, "text-anchor": "middle" },
      `baseline ${number(mean)} ± ${number(std)}`,
    ),
  );
}

function weight({ loss_weight, trained_tokens }) {
  if (!trained_tokens) return "None: it has no trained token.";
  if (loss_weight == null) return "None: it was in no optimizer step.";
  return [
    "Trained tokens × the weight of each:",
    html(
      "code",
      {},
      `${trained_tokens} × ${number(loss_weight)} = ${number(trained_tokens * loss_weight)}`,
    ),
  ];
}
