// A sample's content, as messages or as the tokens that the trainer saw.

import { html, note, number, show } from "./dom.js";

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

export const conversation = ({ messages }) => html("div", "messages", messages.map(message));

function message({ role, name, content, reasoning_content, tool_calls }) {
  const parts = Array.isArray(content) ? content.map((part) => part?.text ?? part) : [content];
  const kind = ["system", "assistant", "tool"].includes(role) ? role : "user";
  return html(
    "div",
    `message ${kind}`,
    html("h4", {}, [role, name].filter(Boolean).join(" · ")),
    reasoning_content
      ? html(
          "details",
          { open: true },
          html("summary", {}, "thinking"),
          html("p", {}, asText(reasoning_content)),
        )
      : null,
    parts.filter((part) => part != null && part !== "").map((part) => html("p", {}, asText(part))),
    Array.from(tool_calls ?? [], (call) => toolCall(call.function ?? call)),
  );
}

function toolCall(call) {
  return html(
    "div",
    "call",
    html("b", {}, `${call.name}`),
    html("pre", {}, asText(call.arguments)),
  );
}

export function tokens({ token_ids, loss_mask, logprobs, versions, turns, pieces }, masked) {
  const turnOf = new Array(token_ids.length);
  for (const turn of turns) turnOf.fill(turn, turn.start, turn.end);
  const details = new Map();
  const stream = [];
  let trained = 0;
  token_ids.forEach((id, i) => {
    const piece = pieces ? pieces[i] : `${id} `;
    if (!loss_mask[i] && !turnOf[i]) {
      // Context is one run of text: a long prompt would be many thousands of elements.
      return typeof stream.at(-1) === "string"
        ? (stream[stream.length - 1] += piece)
        : stream.push(piece);
    }
    const [logprob, version] = loss_mask[i] ? [logprobs[trained], versions[trained++]] : [];
    const span = token(piece, loss_mask[i], logprob);
    details.set(
      span,
      [
        `${JSON.stringify(piece)} · id ${id}`,
        !loss_mask[i]
          ? "sampled, but masked from the loss"
          : logprob == null
            ? "logprob unknown"
            : `logprob ${number(logprob)} (${number(100 * Math.exp(logprob))}%)`,
        turnOf[i] && `temperature ${turnOf[i].temperature}`,
        version != null && `weights ${version}`,
      ]
        .filter(Boolean)
        .join(" · "),
    );
    stream.push(span);
    if (turnOf[i]?.end === i + 1 && turnOf[i].finish_reason !== "stop")
      stream.push(html("span", "cut", `cut off: ${turnOf[i].finish_reason}`));
  });
  const hint = "Point at a sampled token for its logprob.";
  const readout = html("div", "readout", hint);
  const onpointerover = ({ target }) => show(readout, details.get(target) ?? hint);
  return [
    legend(masked),
    !pieces && note("The run folder has no tokenizer for this policy, so these are ids."),
    html("div", { class: "tokens", onpointerover }, stream),
    readout,
  ];
}

function token(piece, trained, logprob) {
  const kind = !trained ? "untrained" : logprob == null ? "trained unknown" : "trained";
  const style = logprob == null ? {} : { "--surprise": (1 - Math.exp(logprob / 2)).toFixed(2) };
  return html(
    "span",
    { class: `token ${kind}${/^\n*$/.test(piece) ? " blank" : ""}`, style },
    piece,
  );
}

function legend(masked) {
  const shades = [0.99, 0.5, 0.1, 0.01].map((p) => token(` ${100 * p}% `, true, Math.log(p)));
  return html(
    "div",
    "key",
    html("span", {}, `${masked}, by probability `, shades, " ", token(" unknown ", true, null)),
    token("sampled, masked", false),
    html("span", {}, "context"),
  );
}
