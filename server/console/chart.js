// A line chart in SVG, with a legend. Point at it for values, drag to zoom, click a colour to see its line alone.

import { element, fill, labelSet, quiet, table } from "./dom.js";
import { formatTime, formatValue, parseValue } from "./format.js";

// No two of these differ only as red does from green.
const COLOURS = "#1c7ed6 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #868e96 #7048e8 #c9bc1f".split(" ");
const MARGIN = { left: 60, right: 16, top: 10, bottom: 24 };
const TICK_SECONDS = [1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const LEAST_DRAG_PIXELS = 8;
const KEYS = "Left and Right move in time, Up and Down choose a series, and + and - zoom.";

/** Of a range query's result. A native histogram gives its count. */
export function linesOf(result) {
  return result.map(({ metric, values = [], histograms = [] }) => ({
    labels: metric,
    points: [...values, ...histograms.map(([time, { count }]) => [time, count])]
      .map(([time, text]) => [time, parseValue(text)])
      .sort(([a], [b]) => a - b),
  }));
}

/** Each series has `labels`, and `points` as [seconds, number], on the grid of `start`, `end` and `step`. */
export function chart(series, grid, onZoom, { isCompact = false } = {}) {
  const lines = series.map((one, index) => ({
    ...one,
    colour: COLOURS[index % COLOURS.length],
    numbers: one.points.map(([, value]) => value).filter(Number.isFinite),
  }));
  const node = element("div.chart", { tabIndex: 0, role: "application", ariaLabel: `A chart. ${KEYS}` });
  let alone = null;
  const redraw = () => node.clientWidth && draw(node, alone ? [alone] : lines, grid, onZoom);
  new ResizeObserver(redraw).observe(node);

  function swatch(line) {
    const onclick = () => {
      alone = alone === line ? null : line;
      redraw();
    };
    const title = "Show this series alone, or all again";
    return element("button.swatch", { title, onclick, style: { background: line.colour } });
  }
  const name = (line) => [swatch(line), labelSet(line.labels)];
  if (isCompact) return [node, element("div.legend", {}, lines.map((line) => element("span", {}, name(line))))];

  const number = (title, value) => ({ title, value, show: (line) => formatValue(value(line)), isNumber: true });
  const extreme = (pick) => (line) => (line.numbers.length ? line.numbers.reduce((a, b) => pick(a, b)) : NaN);
  const columns = [
    { title: "Series", value: (line) => JSON.stringify(line.labels), show: name },
    number("Min", extreme(Math.min)),
    number("Max", extreme(Math.max)),
    { ...number("Last", (line) => line.points.at(-1)[1]), show: last },
  ];
  function last({ points }) {
    const [time, value] = points.at(-1);
    return [formatValue(value), time + grid.step <= grid.end && element("div.warning", {}, `ended ${formatTime(time).slice(5, 16)}`)];
  }
  return [node, table(columns, lines)];
}

function draw(node, lines, grid, onZoom) {
  const { start, end, step } = grid;
  const [left, right] = [MARGIN.left, node.clientWidth - MARGIN.right];
  const [top, bottom] = [MARGIN.top, node.clientHeight - MARGIN.bottom];
  const values = valueTicks(lines);
  const x = (time) => left + ((time - start) / (end - start)) * (right - left);
  const y = (value) => bottom - ((value - values[0]) / (values.at(-1) - values[0])) * (bottom - top);

  const svg = shape("svg", { role: "img", "aria-label": `A chart of ${lines.length} series` });
  const digits = Math.ceil(Math.log10(Math.max(-values[0], values.at(-1)) / (values[1] - values[0]))) + 2;
  for (const value of values) {
    svg.append(shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }));
    const text = formatValue(value, digits, 1000);
    svg.append(shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, text));
  }
  for (const [time, text] of timeTicks(start, end, (right - left) / 100)) {
    svg.append(shape("line", { x1: x(time), x2: x(time), y1: bottom, y2: bottom + 5 }));
    svg.append(shape("text", { x: x(time), y: bottom + 18, "text-anchor": "middle" }, text));
  }
  for (const { points, colour } of lines) {
    let [path, previous] = ["", -Infinity];
    for (const [time, value] of points.filter((point) => Number.isFinite(point[1]))) {
      const at = `${x(time).toFixed(1)} ${y(value).toFixed(1)}`;
      // A missing step is a gap, and a lone point a dot.
      path += time - previous > 1.5 * step ? `M${at}h1` : `L${at}`;
      previous = time;
    }
    svg.append(shape("path", { d: path, stroke: colour }));
  }

  const overlay = svg.appendChild(shape("g"));
  const tooltip = element("div.tooltip", { hidden: true, ariaLive: "polite" });
  const pixelOf = (event) => Math.min(Math.max(event.clientX - node.getBoundingClientRect().left, left), right);
  const timeAt = (pixel) => start + ((pixel - left) / (right - left)) * (end - start);
  let dragStart = null;

  let [shownTime, shownLine] = [start + Math.floor((end - start) / step) * step, lines[0]];

  /** Those with a value at this time, the highest first. */
  const valuesAt = (time) =>
    lines
      .map((line) => ({ line, value: line.points.find(([at]) => Math.abs(at - time) < step / 2)?.[1] }))
      .filter(({ value }) => Number.isFinite(value))
      .sort((a, b) => b.value - a.value);
  const onGrid = (time) => start + Math.min(Math.max(Math.round((time - start) / step), 0), Math.floor((end - start) / step)) * step;

  function hover(event) {
    const time = onGrid(timeAt(pixelOf(event)));
    const distance = ({ value }) => Math.abs(y(value) - (event.clientY - node.getBoundingClientRect().top));
    show(time, valuesAt(time).sort((a, b) => distance(a) - distance(b))[0]);
  }
  function onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const steps = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    const ranks = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const reach = { "+": 1 / 4, "=": 1 / 4, "-": 1 }[event.key] * (end - start);
    if (reach) onZoom(Math.floor(shownTime - reach), Math.ceil(Math.min(shownTime + reach, Date.now() / 1000)));
    else if (steps || ranks) {
      const time = onGrid(shownTime + (steps ?? 0) * (event.shiftKey ? 10 : 1) * step);
      const found = valuesAt(time);
      const rank = Math.max(found.findIndex(({ line }) => line === shownLine), 0);
      show(time, found.at((rank + (ranks ?? 0)) % found.length));
    } else return;
    event.preventDefault();
  }
  function show(time, nearest) {
    [shownTime, shownLine] = [time, nearest?.line ?? shownLine];
    fill(overlay, shape("line", { class: "cursor", x1: x(time), x2: x(time), y1: top, y2: bottom }));
    tooltip.hidden = !nearest;
    if (!nearest) return;
    overlay.append(shape("circle", { cx: x(time), cy: y(nearest.value), r: 4, fill: nearest.line.colour }));
    const value = element("b", {}, formatValue(nearest.value, 7));
    fill(tooltip, value, quiet(` at ${formatTime(time)}`), element("br"), labelSet(nearest.line.labels));
    const isOnLeft = x(time) < node.clientWidth / 2;
    tooltip.style.left = isOnLeft ? `${x(time) + 14}px` : "";
    tooltip.style.right = isOnLeft ? "" : `${node.clientWidth - x(time) + 14}px`;
  }
  svg.onpointerdown = (event) => {
    dragStart = event.button === 0 ? pixelOf(event) : null;
    svg.setPointerCapture(event.pointerId);
    hover(event);
  };
  svg.onpointermove = (event) => {
    if (dragStart === null) return hover(event);
    const [from, width] = [Math.min(dragStart, pixelOf(event)), Math.abs(pixelOf(event) - dragStart)];
    fill(overlay, shape("rect", { x: from, width, y: top, height: bottom - top }));
  };
  svg.onpointerup = (event) => {
    const [from, to] = [dragStart ?? pixelOf(event), pixelOf(event)].sort((a, b) => a - b);
    dragStart = null;
    if (to - from >= LEAST_DRAG_PIXELS) onZoom(Math.floor(timeAt(from)), Math.ceil(timeAt(to)));
  };
  function hide() {
    dragStart = null;
    tooltip.hidden = true;
    fill(overlay);
  }
  // A finger leaves as soon as it is lifted, which is when its value can first be read.
  svg.onpointerleave = (event) => event.pointerType === "touch" || hide();
  svg.onpointercancel = node.onblur = hide;
  node.onkeydown = onKey;
  fill(node, svg, tooltip);
}

/** Round numbers, from below the least value to above the greatest. */
function valueTicks(lines) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of lines.flatMap((line) => line.numbers)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (!Number.isFinite(high - low)) [low, high] = [0, 1];
  if (high - low <= Math.abs(high) * 1e-12) [low, high] = [Math.min(low, 0), high ? Math.max(high, 0) : 1];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const spacing = unit * ([1, 2, 5].find((factor) => (high - low) / (factor * unit) <= 6) ?? 10);
  const [first, last] = [Math.floor(low / spacing), Math.ceil(high / spacing)];
  return Number.isFinite(last - first) ? Array.from({ length: last - first + 1 }, (_, i) => (first + i) * spacing) : [0, 1];
}

function timeTicks(start, end, most) {
  const least = (end - start) / Math.max(most, 2);
  const spacing = TICK_SECONDS.find((seconds) => seconds >= least) ?? Math.ceil(least / 86400) * 86400;
  const ticks = [];
  for (let time = Math.ceil(start / spacing) * spacing; time <= end; time += spacing) {
    const text = formatTime(time);
    ticks.push([time, time % 86400 ? text.slice(11, spacing < 60 ? 19 : 16) : text.slice(0, 10)]);
  }
  return ticks;
}

function shape(tag, attributes = {}, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}
