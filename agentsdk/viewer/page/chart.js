// One chart. A series is {label, colour, points: [[step, value]], spread: Map(step, half-width),
// open(step)}. A mark is {step, colour}, and stands just before its step.

import { html, show, svg } from "./dom.js";
import { digitsToTell, number } from "./numbers.js";
import { colour } from "./runs.js";

const HEIGHT = 170;
const SMOOTH_ABOVE = 60; // points
const MARGIN = { left: 52, right: 10, top: 8, bottom: 22 };

export function chart({ title, hint, series, stacked, marks }) {
  const plot = html("div", "plot");
  const step = html("span", "step");
  const values = series.map(() => html("b"));
  const legend = series.map((each, i) =>
    html("span", { class: "swatch", style: colour(each.colour) }, each.label, " ", values[i]),
  );
  const lookups = series.map(({ points }) => new Map(points));
  const digits = series.map(({ points }) => digitsToTell(points.slice(-1000).map(([, v]) => v)));
  const showValues = (at) => {
    show(step, at == null ? "" : `step ${at}`);
    series.forEach(({ points }, i) =>
      show(values[i], number(at == null ? points.at(-1)[1] : lookups[i].get(at), digits[i])),
    );
  };
  showValues();
  // Drawn at its real width, so that text is never stretched.
  new ResizeObserver(([{ contentRect }]) => {
    if (contentRect.width) show(plot, draw(contentRect.width, series, stacked, marks, showValues));
  }).observe(plot);
  const heading = html("h3", { title: hint }, html("span", {}, title), step);
  return html("section", "card chart", heading, plot, html("div", "legend", legend));
}

function draw(width, series, stacked, marks, showValues) {
  const steps = [...new Set(series.flatMap(({ points }) => points.map(([step]) => step)))].sort(
    (a, b) => a - b,
  );
  const bands = stacked ? stack(series, steps) : series.map(spreadBand);
  const heights = [
    ...bands.flat().flatMap(([, ...ends]) => ends),
    ...series.flatMap(({ points }) => points.map(([, v]) => v)),
  ];
  const yTicks = ticks(
    heights.reduce((a, b) => Math.min(a, b)),
    heights.reduce((a, b) => Math.max(a, b)),
    4,
  );
  const x = scale(steps[0], steps.at(-1), MARGIN.left, width - MARGIN.right);
  const y = scale(yTicks[0], yTicks.at(-1), HEIGHT - MARGIN.bottom, MARGIN.top);
  const xTicks = ticks(steps[0], steps.at(-1), 5).filter(
    (t) => Number.isInteger(t) && t >= steps[0] && t <= steps.at(-1),
  );
  const path = (points) =>
    `M${points.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L")}`;
  const outline = (band) => [
    ...band.map(([step, low]) => [step, low]),
    ...band.map(([step, , high]) => [step, high]).reverse(),
  ];

  const curves = series.map(({ points, colour: own }, i) =>
    svg(
      "g",
      { style: colour(own) },
      bands[i].length > 0 &&
        svg("path", { class: stacked ? "area" : "spread", d: `${path(outline(bands[i]))}Z` }),
      !stacked &&
        points.length > SMOOTH_ABOVE &&
        svg("path", { class: "line faint", d: path(points) }),
      !stacked && svg("path", { class: "line", d: path(smoothed(points)) }),
      !stacked &&
        points.length <= 16 &&
        points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })),
    ),
  );
  const cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
  const stepAt = ({ clientX, currentTarget }) => {
    const distance = (step) =>
      Math.abs(x(step) - clientX + currentTarget.getBoundingClientRect().left);
    return steps.reduce((best, step) => (distance(step) < distance(best) ? step : best));
  };
  const onclick = (event) => {
    const [step, height] = [
      stepAt(event),
      event.clientY - event.currentTarget.getBoundingClientRect().top,
    ];
    const distance = ({ points }) => Math.abs(y(new Map(points).get(step) ?? Infinity) - height);
    series.reduce((best, each) => (distance(each) < distance(best) ? each : best)).open(step);
  };
  const resumes = marks
    .filter(({ step }) => step > steps[0] && step <= steps.at(-1))
    .map(({ step, colour: own }) =>
      svg("path", {
        class: "resume",
        style: colour(own),
        d: `M${x(step - 0.5)},${MARGIN.top}V${HEIGHT - MARGIN.bottom}`,
      }),
    );
  const yDigits = digitsToTell(yTicks, 4);
  const onpointermove = (event) => {
    const step = stepAt(event);
    cursor.setAttribute("transform", `translate(${x(step)})`);
    showValues(step);
  };
  return svg(
    "svg",
    {
      width,
      height: HEIGHT,
      onpointermove,
      onpointerleave: () => showValues(),
      onclick,
    },
    yTicks.map((t) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(t), y2: y(t) }),
      svg("text", { x: MARGIN.left - 6, y: y(t) + 4, "text-anchor": "end" }, number(t, yDigits)),
    ]),
    xTicks.map((t) => svg("text", { x: x(t), y: HEIGHT - 5, "text-anchor": "middle" }, t)),
    resumes,
    curves,
    cursor,
  );
}

function smoothed(points) {
  const reach = Math.ceil(points.length / SMOOTH_ABOVE) - 1;
  return points.map(([step], i) => {
    const near = points.slice(Math.max(0, i - reach), i + reach + 1);
    return [step, near.reduce((sum, [, value]) => sum + value, 0) / near.length];
  });
}

// A band is a list of [step, low, high].
function stack(series, steps) {
  const tops = steps.map(() => 0);
  return series.map(({ points }) => {
    const values = new Map(points);
    return steps.map((step, i) => [step, tops[i], (tops[i] += values.get(step) ?? 0)]);
  });
}

function spreadBand({ points, spread }) {
  return points
    .filter(([step]) => spread.has(step))
    .map(([step, v]) => [step, v - spread.get(step), v + spread.get(step)]);
}

export function scale(low, high, from, to) {
  return (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
}

// About `wanted` round numbers that span low to high.
function ticks(low, high, wanted) {
  if (high - low <= 1e-9 * Math.abs(high))
    [low, high] = [Math.min(low, 0), Math.max(high, 0) || (low ? 0 : 1)];
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap)];
  return Array.from({ length: last - first + 1 }, (_, i) => (first + i) * gap);
}
