// A range that ends now or at a fixed time.

import { button, element, fill } from "./dom.js";
import { formatDuration, formatTime, parseDuration, parseTime } from "./format.js";

const RANGES = ["5m", "15m", "30m", "1h", "2h", "6h", "12h", "1d", "2d", "7d", "30d", "90d"];
const DEFAULT_RANGE = "1h";
const STEPS = 300;
const ROUND_STEPS = [1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600];

export class TimePicker {
  #range = element("select", { ariaLabel: "Range", title: "Range" });
  #start = element("input", { ariaLabel: "Start time", title: "Start time, like 2026-01-31 12:00", placeholder: "or from", size: 17 });
  #end = element("input", { ariaLabel: "End time", title: "End time, like 2026-01-31 12:00", size: 17 });
  #step = element("input", { ariaLabel: "Step", title: "Step, like 30s", placeholder: "auto step", size: 7 });
  #onChange;

  /** `fields` are those to show besides the end. */
  constructor({ range = DEFAULT_RANGE, from = "", end = "", step = "" }, onChange, fields = ["range", "step"]) {
    const has = (field) => fields.includes(field);
    this.#onChange = onChange;
    this.#showRange(range);
    Object.assign(this.#end, { value: end, placeholder: "until now" });
    if (!fields.length) Object.assign(this.#end, { ariaLabel: "Time", title: "Time, like 2026-01-31 12:00", placeholder: "now" });
    this.#step.value = step;
    this.#start.value = has("start") ? from : "";
    this.#start.onchange = this.#end.onchange = this.#step.onchange = () => onChange();
    this.#range.onchange = () => ((this.#start.value = ""), onChange());
    const earlier = button("‹", () => this.#shift(-0.5), { title: "Earlier", ariaLabel: "Earlier" });
    const later = button("›", () => this.#shift(0.5), { title: "Later", ariaLabel: "Later" });
    const ends = element("div.joined", {}, earlier, this.#end, later);
    this.nodes = [has("range") && this.#range, has("start") && this.#start, ends, has("step") && this.#step].filter(Boolean);
  }

  get state() {
    const [from, end, step] = [this.#start, this.#end, this.#step].map((field) => field.value.trim());
    return { range: this.#range.value, from, end, step };
  }

  /** Start, end and step in seconds. Throws if a field cannot be read. */
  get grid() {
    const { state } = this;
    const end = state.end ? parseTime(state.end) : Math.floor(Date.now() / 1000);
    const range = state.from ? end - parseTime(state.from) : parseDuration(state.range);
    const round = ROUND_STEPS.find((seconds) => seconds >= range / STEPS) ?? Math.ceil(range / STEPS / 3600) * 3600;
    const step = state.step ? parseDuration(state.step) : round;
    this.#end.ariaInvalid = Number.isNaN(end);
    this.#start.ariaInvalid = Boolean(state.from) && !Number.isNaN(end) && !(range > 0);
    this.#step.ariaInvalid = Boolean(state.step) && !(step > 0);
    if (Number.isNaN(end)) throw new Error("The end time should be like 2026-01-31 12:00, on a day that exists, or empty for now.");
    if (state.from && !(range > 0)) throw new Error("The start time should be like 2026-01-31 12:00, and before the end.");
    if (!(range > 0)) throw new Error("The range should be a duration like 90m or 2d.");
    if (!(step > 0)) throw new Error("The step should be a duration like 30s, or empty.");
    return { start: end - range, end, step };
  }

  /** An instant query has no use for the range and the step. */
  set isInstant(isInstant) {
    this.#range.hidden = this.#step.hidden = isInstant;
  }

  zoom(start, end) {
    this.#showRange(formatDuration(end - start));
    this.#start.value = "";
    this.#end.value = formatTime(end);
    this.#onChange();
  }

  #shift(ranges) {
    const now = Date.now() / 1000;
    const end = (parseTime(this.state.end) || now) + ranges * parseDuration(this.state.range);
    this.#end.value = end < now - 1 ? formatTime(end) : "";
    this.#onChange();
  }

  #showRange(range) {
    fill(this.#range, [...new Set([...RANGES, range])].map((text) => element("option", { value: text }, text)));
    this.#range.value = range;
  }
}
