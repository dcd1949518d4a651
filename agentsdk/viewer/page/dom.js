// Elements and numbers. A string given as a child always becomes text, never markup.

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

// `properties` is a class name, or attributes, `style` and `on...` handlers.
function fill(element, properties = {}, ...children) {
  if (typeof properties === "string") properties = { class: properties };
  for (const [name, value] of Object.entries(properties)) {
    if (name === "style")
      for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (name.startsWith("on")) element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return show(element, children);
}

export function show(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity))
    if (child != null && child !== false) element.append(child);
  return element;
}

export const note = (...text) => html("p", "note", text);
export const problem = (error) => html("p", { class: "problem", role: "alert" }, error.message);
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const text =
    size >= 1e4
      ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits })
      : size >= 100
        ? Math.round(value).toLocaleString("en")
        : size && size < 1e-3
          ? Number(value.toPrecision(2)).toExponential()
          : String(Number(value.toPrecision(digits)));
  return text.replace(/^-/, "−");
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const sign = (value) => (value > 0 ? "up" : value < 0 ? "down" : "flat");
