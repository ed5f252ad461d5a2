// Scales and their legends. A paint has a CSS `colour`, and may have a `mark` that is drawn on it.

import { element } from "./dom.js";

const STEPS = 10;

export const STATE_PAINTS = {
  idle: { colour: "var(--idle)", mark: "–", title: "held and idle" },
  reserved: { colour: "var(--reserved)", title: "reserved" },
  free: { colour: "var(--free)", title: "free" },
  unreadable: { colour: "var(--fault)", mark: "?", title: "no reading" },
  missing: { colour: "var(--text)", mark: "×", title: "missing" },
};

export class Scale {
  /** `kind` is "use" or "heat", whose ends are in style.css. */
  constructor(kind, low, high, unit) {
    Object.assign(this, { low, high, unit });
    this.paints = Array.from({ length: STEPS }, (_, step) => ({
      colour: `color-mix(in oklch, var(--${kind}-high) ${(100 * step) / (STEPS - 1)}%, var(--${kind}-low))`,
    }));
  }

  paintOf(value) {
    const step = Math.floor((STEPS * (value - this.low)) / (this.high - this.low));
    return this.paints[Math.min(Math.max(step, 0), STEPS - 1)];
  }
}

const key = ({ colour, mark }) => element("span.key", { ariaHidden: "true", style: { background: colour } }, mark);

export function legend(scale, paints) {
  const steps = scale && element("span", {}, `${scale.low}`, element("span.scale", {}, scale.paints.map(key)), `${scale.high}${scale.unit}`);
  return element("div.legend", {}, steps, paints.map((paint) => element("span", {}, key(paint), paint.title)));
}

/** As a canvas needs it, for the light or dark scheme in force. */
export function resolved(colour) {
  const probe = document.body.appendChild(element("span", { hidden: true, style: { color: colour } }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}
