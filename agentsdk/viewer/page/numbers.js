// Numbers as text, with as many digits as it takes to be true.

const MOST_DIGITS = 12;

export function number(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const rounded = (least) => Number(value.toPrecision(Math.max(digits, least)));
  const text =
    size >= 1e4 && digits <= 4
      ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: digits })
      : size && size < 1e-3
        ? rounded(1).toExponential()
        : String(rounded(size >= 100 ? 4 : 1));
  return text.replace(/^-/, "−");
}

export const signed = (value, digits) => (value > 0 ? "+" : "") + number(value, digits);
export const sign = (value) => (value > 0 ? "up" : value < 0 ? "down" : "flat");
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

// The fewest digits, from `least` on, for which `isEnough` holds.
export function digitsUntil(least, isEnough) {
  let digits = least;
  while (digits < MOST_DIGITS && !isEnough(digits)) digits++;
  return digits;
}

// Enough digits to show how these values differ: 100.41 and 100.58 are not both 100.
export function digitsToTell(values, least = 3) {
  const known = values.filter((value) => value != null);
  const range = Math.max(...known) - Math.min(...known);
  const error = (value, digits) => Math.abs(value.toPrecision(digits) - value);
  const isNoise = range <= 1e-9 * Math.abs(known[0]);
  return digitsUntil(least, (d) => isNoise || known.every((v) => error(v, d) <= range / 20));
}

export function ago(seconds) {
  const age = Math.max(0, Date.now() / 1000 - seconds);
  const units = { day: 86400, hour: 3600, minute: 60 };
  const [unit, size] = Object.entries(units).find(([, size]) => age >= size) ?? [];
  return unit ? `${count(Math.floor(age / size), unit)} ago` : "under a minute ago";
}
