// Numbers, durations and times as text. Times are in seconds, and in UTC.

const UNITS = { y: 31536000, w: 604800, d: 86400, h: 3600, m: 60, s: 1 };
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const formatCount = (count) => whole.format(count);
export const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const parseValue = (text) => Number(text.replace("Inf", "Infinity"));
export const formatTime = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ");

export function formatValue(value, digits = 4, shortFrom = 1e4) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "+Inf" : "-Inf";
  const size = Math.abs(value);
  if (size >= 1e18 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  const power = size < shortFrom ? 0 : Math.floor(Math.log10(size) / 3);
  return Number((value / 1000 ** power).toPrecision(digits)) + " kMGTP"[power].trim();
}

export function formatBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** Exact, as in `1h30m`. */
export function formatDuration(seconds) {
  let text = "";
  for (const unit of "dhms") {
    if (seconds >= UNITS[unit]) text += Math.floor(seconds / UNITS[unit]) + unit;
    seconds %= UNITS[unit];
  }
  return text || "0s";
}

/** Rounded, as in `85 ms` or `3d 4h`. */
export function formatElapsed(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(seconds < 0.01 ? 1 : 3))} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(1))} s`;
  return formatDuration(seconds).match(/\d+\D/g).slice(0, 2).join(" ");
}

/** NaN unless it is like `90s` or `1h30m`. */
export function parseDuration(text) {
  if (!/^(\d{1,9}[ywdhms])+$/.test(text)) return NaN;
  return text.match(/\d+\D/g).reduce((sum, part) => sum + parseInt(part) * UNITS[part.at(-1)], 0);
}

/** NaN unless it is like `2026-01-31 12:00`. */
export function parseTime(text) {
  const found = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?)Z?)?$/.exec(text);
  const seconds = found ? Date.parse(`${found[1]}T${found[2] ?? "00:00"}Z`) / 1000 : NaN;
  // Date.parse takes 31 February for a day in March.
  return Number.isFinite(seconds) && formatTime(seconds).startsWith(found[1]) ? seconds : NaN;
}

/** A metric or label name as PromQL needs it written. */
export const isPlainName = (name) => /^[a-zA-Z_][\w:]*$/.test(name);
export const quotedName = (name) => (isPlainName(name) ? name : JSON.stringify(name));
export const selectorOf = (metric) => (isPlainName(metric) ? metric : `{${JSON.stringify(metric)}}`);
