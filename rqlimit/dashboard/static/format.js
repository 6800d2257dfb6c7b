// Numbers and times, for people.

const exact = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const rounded = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
  ["ms", 0.001],
];

export const count = (value) => (value == null ? "–" : exact.format(value));
export const compact = (value) => rounded.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

export function duration(seconds) {
  if (seconds == null) return "–";
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? UNITS.at(-1);
  const value = seconds / length;
  return `${count(value < 10 ? value : Math.round(value))}${unit}`;
}

/** `now` is Redis's time, since the browser's clock may be off. */
export function relative(time, now) {
  if (!time) return "–";
  const seconds = Math.round((new Date(time) - new Date(now)) / 1000);
  if (seconds === 0) return "now";
  return seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
}

export const sum = (rows, field) => rows.reduce((total, row) => total + row[field], 0);
