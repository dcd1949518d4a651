// One group: its rollouts, the chosen rollout's siblings, and the chosen sample.

import { explain } from "./advantage.js";
import { count, html, note, number, problem, show, sign, signed } from "./dom.js";
import { get, linkTo, linkWith, place } from "./link.js";
import { conversation, tokens } from "./sample.js";

let shown;

export async function showGroup(pane, run) {
  const now = place();
  const key = linkTo(now);
  if (key === shown) return;
  shown = key;
  if (!now.group) return show(pane);
  const content = await describe(now, run).catch(problem);
  if (key === shown) show(pane, content);
}

async function describe(now, run) {
  const where = { evaluation: now.evaluation, step: now.at, group: now.group };
  const group = await get("group", where);
  const rollout = now.rollout
    ? group.find(({ rollout_id }) => rollout_id === now.rollout)
    : group[0];
  if (!rollout) throw new Error(`There is no rollout ${now.rollout} in this group.`);
  const index = Number(
    now.sample ??
      Math.max(
        0,
        rollout.samples.findIndex(({ role }) => role === now.role),
      ),
  );
  const sample = rollout.samples[index];
  const content =
    rollout.samples.length &&
    (await get("sample", { ...where, rollout: rollout.rollout_id, sample: index }));
  return [
    heading(rollout, group),
    rollout.error &&
      html(
        "section",
        "card error",
        html("h3", {}, "Why it did not finish"),
        html("pre", {}, rollout.error),
      ),
    texts(rollout),
    sample
      ? [
          siblings(rollout, sample),
          html(
            "div",
            "sample",
            transcript(sample, content, now),
            explain(sample, rollout, group, run),
          ),
        ]
      : note("No chat of this rollout replied."),
  ];
}

// Coloured by how its reward compares with the rest of its group.
export function rolloutChip(rollout, group, href, inOpenGroup) {
  const rewards = group.map(({ reward }) => reward).filter((reward) => reward != null);
  const lead = rewards.reduce((sum, reward) => sum + (rollout.reward - reward), 0);
  const broken = rollout.status !== "ok";
  const classes = [
    "chip",
    broken ? "broken" : rollout.reward == null ? "flat" : sign(lead),
    rollout.matches === false && "faded",
    inOpenGroup && rollout.rollout_id === (place().rollout ?? group[0].rollout_id) && "on",
  ];
  return html(
    "a",
    { href, class: classes.filter(Boolean).join(" "), title: rollout.rollout_id },
    broken ? rollout.status : number(rollout.reward, 2),
  );
}

function heading(rollout, group) {
  const fact = (name, value) => html("span", {}, `${name} `, html("b", {}, value));
  const figures = (values) =>
    Object.entries(values)
      .filter(([name]) => name !== "reward")
      .map(([name, value]) => fact(name, number(value)));
  const chips = group.map((other) =>
    rolloutChip(other, group, linkWith({ rollout: other.rollout_id, sample: null }), true),
  );
  return html(
    "div",
    "heading",
    html("h2", {}, `Rollout ${group.indexOf(rollout) + 1} of ${group.length}`),
    html("div", "chips", chips),
    html(
      "div",
      "facts",
      fact("step", place().at),
      fact("row", rollout.row),
      rollout.agent ? fact("agent", rollout.agent) : null,
      rollout.eval_set ? fact("set", rollout.eval_set) : null,
      fact("id", rollout.rollout_id),
      fact("status", rollout.status),
      fact("seconds", number(rollout.seconds, 2)),
      fact("reward", number(rollout.reward)),
      figures(rollout.rewards),
      figures(rollout.logged),
    ),
  );
}

// The output, where there are several chats to choose it from, and what was logged as text.
function texts({ output, notes, samples }) {
  const named = Object.entries(notes);
  if (output != null && samples.length > 1) named.unshift(["output", [output]]);
  const entry = ([name, values]) => [html("h3", {}, name), values.map((v) => html("pre", {}, v))];
  return named.length > 0 && html("section", "card texts", named.map(entry));
}

function siblings({ samples }, chosen) {
  const tabs = samples.map((sample, i) => {
    const namesakes = samples.filter(({ role }) => role === sample.role);
    const name =
      namesakes.length > 1 ? `${sample.role} ${namesakes.indexOf(sample) + 1}` : sample.role;
    return html(
      "a",
      {
        href: linkWith({ sample: i }),
        class: sample === chosen ? "on" : "",
        title: `chat ${sample.chat_id}, part ${sample.part}`,
      },
      name,
      sample.advantage != null && html("small", sign(sample.advantage), signed(sample.advantage)),
    );
  });
  return html("nav", "siblings", tabs);
}

function transcript(sample, content, now) {
  const asTokens = now.as === "tokens" || !content.messages.length;
  // The mask says what may be trained. Without an advantage, nothing was.
  const masked = sample.advantage == null ? "sampled" : "trained";
  const trained = sample.advantage == null ? "none" : sample.trained_tokens.toLocaleString("en");
  const choice = (label, as, on) =>
    html("a", { href: linkWith({ as }), class: on ? "on" : "" }, label);
  return html(
    "section",
    "card transcript",
    html(
      "div",
      "bar",
      html(
        "div",
        "switch",
        choice("Conversation", null, !asTokens),
        choice("Tokens", "tokens", asTokens),
      ),
      html(
        "small",
        {},
        `${count(sample.tokens, "token")}, ${trained} trained · policy ${sample.policy}`,
      ),
    ),
    asTokens ? tokens(content, masked) : conversation(content),
  );
}
