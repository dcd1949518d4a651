// A group's rollouts in a row, coloured by how each reward compares with the others.

import { html } from "./dom.js";
import { digitsToTell, number, sign } from "./numbers.js";

export function rolloutChips(group, chosenId, linkOf) {
  const rewards = group.map(({ reward }) => reward).filter((reward) => reward != null);
  const digits = digitsToTell(rewards, 2);
  const chip = (rollout) => {
    const lead = rewards.reduce((sum, reward) => sum + (rollout.reward - reward), 0);
    const broken = rollout.status !== "ok";
    const classes = [
      "chip",
      broken ? "broken" : rollout.reward == null ? "flat" : sign(lead),
      rollout.matches === false && "faded",
      rollout.rollout_id === chosenId && "on",
    ];
    return html(
      "a",
      {
        href: linkOf(rollout),
        class: classes.filter(Boolean).join(" "),
        title: rollout.rollout_id,
      },
      broken ? rollout.status : number(rollout.reward, digits),
    );
  };
  return html("div", "chips", group.map(chip));
}
