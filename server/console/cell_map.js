// Groups of cells on one canvas, since a page cannot hold an element for each of 60,000 GPUs.

import { resolved } from "./colours.js";
import { element, fill } from "./dom.js";

// Cells come in strips, each of which is usually one node.
const STRIP = 8;
const PITCH = { least: 4, most: 22, withLines: 7, withMarks: 11 };
// Cells shrink to keep the map within about this area, or down to their least size.
const WANTED_PIXELS = 240000;
const TITLE = { height: 18, width: 130, mostGroups: 400 };
const MOST_ROWS_OF_A_NARROW_GROUP = 8;
// Browsers refuse larger canvases.
const MOST = { pixels: 16e6, side: 16000 };

export class CellMap {
  #canvas = element("canvas", { tabIndex: 0, role: "application", ariaLabel: "Map of GPUs. The arrow keys choose one." });
  #ring = element("div.ring", { hidden: true });
  #tooltip = element("div.tooltip", { hidden: true });
  node = element("div.map", {}, this.#canvas, this.#ring, this.#tooltip);
  #groups = [];
  #paintOf;
  #layout = layOut([], 0);
  #chosen = -1;

  /** A cell is a number. `describe(cell)` gives its tooltip. */
  constructor({ describe, onChoose, signal }) {
    const cellOf = (event) => this.#cellAt(event.offsetX, event.offsetY);
    const choose = (cell) => cell !== undefined && onChoose(cell);
    this.#canvas.onclick = (event) => choose(cellOf(event));
    this.#canvas.onpointermove = (event) => event.pointerType === "touch" || this.#point(event, cellOf(event), describe);
    this.#canvas.onpointerleave = () => (this.#tooltip.hidden = true);
    this.#canvas.onkeydown = (event) => {
      if (!event.key.startsWith("Arrow") || event.altKey) return;
      event.preventDefault();
      choose(this.#neighbour(event.key));
    };
    const resizes = new ResizeObserver(() => this.node.clientWidth !== this.#layout.width && this.#draw());
    resizes.observe(this.node);
    signal.addEventListener("abort", () => resizes.disconnect());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw(), { signal });
  }

  /** Each group has a `title`, and cells as its `members`. */
  show(groups, paintOf) {
    [this.#groups, this.#paintOf] = [groups, paintOf];
    this.#tooltip.hidden = true;
    this.#draw();
  }

  /** -1 for none. */
  mark(cell, { scroll = false } = {}) {
    this.#chosen = cell;
    const at = this.#placeOf(cell);
    this.#ring.hidden = !at;
    if (!at) return;
    const size = `${this.#layout.pitch - 1}px`;
    Object.assign(this.#ring.style, { left: `${at.x}px`, top: `${at.y}px`, width: size, height: size });
    if (scroll) this.#ring.scrollIntoView({ block: "nearest" });
  }

  #draw() {
    if (!this.node.clientWidth) return;
    const { width, height, pitch, blocks } = (this.#layout = layOut(this.#groups, this.node.clientWidth));
    const scale = Math.min(devicePixelRatio, MOST.side / height, Math.sqrt(MOST.pixels / (width * height)));
    Object.assign(this.#canvas, { width: width * scale, height: height * scale });
    const context = this.#canvas.getContext("2d");
    context.scale(scale, scale);

    const corners = new Map();
    for (const block of blocks) {
      block.members.forEach((cell, index) => {
        const paint = this.#paintOf(cell);
        if (!corners.has(paint)) corners.set(paint, []);
        corners.get(paint).push(block.xOf(index), block.yOf(index));
      });
    }
    // Between tiny cells, lines would hide the one that differs.
    const size = pitch >= PITCH.withLines ? pitch - 1 : pitch;
    const markColour = resolved("var(--card)");
    Object.assign(context, { font: `bold ${pitch - 2}px system-ui`, textAlign: "center", textBaseline: "middle" });
    for (const [{ colour, mark }, at] of corners) {
      const hasMark = mark && pitch >= PITCH.withMarks;
      context.fillStyle = resolved(colour);
      for (let i = 0; i < at.length; i += 2) context.fillRect(at[i], at[i + 1], size, size);
      context.fillStyle = markColour;
      for (let i = 0; hasMark && i < at.length; i += 2) context.fillText(mark, at[i] + size / 2, at[i + 1] + size / 2 + 1);
    }
    Object.assign(context, { font: "12px system-ui", textAlign: "left", fillStyle: resolved("var(--text)") });
    for (const { title, hasTitle, x, y, width: room } of blocks) {
      if (hasTitle) context.fillText(shortened(context, title, room), x, y - TITLE.height / 2);
    }
    this.mark(this.#chosen);
  }

  #placeOf(cell) {
    const block = cell >= 0 && this.#layout.blocks.find(({ members }) => members.includes(cell));
    const index = block && block.members.indexOf(cell);
    return block && { block, index, x: block.xOf(index), y: block.yOf(index) };
  }

  #cellAt(x, y) {
    const { blocks, pitch, stripPitch } = this.#layout;
    const block = blocks.find((each) => x >= each.x && x < each.x + each.width && y >= each.y && y < each.y + each.height);
    if (!block) return undefined;
    const [strip, inStrip] = [Math.floor((x - block.x) / stripPitch), Math.floor(((x - block.x) % stripPitch) / pitch)];
    return block.members[Math.floor((y - block.y) / pitch) * block.columns + strip * STRIP + Math.min(inStrip, STRIP - 1)];
  }

  /** Past a group's edge comes the next group. */
  #neighbour(key) {
    const { blocks } = this.#layout;
    const { block, index } = this.#placeOf(this.#chosen) || {};
    if (!block) return blocks[0]?.members[0];
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -block.columns, ArrowDown: block.columns }[key];
    return block.members[index + step] ?? blocks[blocks.indexOf(block) + Math.sign(step)]?.members.at(step > 0 ? 0 : -1);
  }

  #point({ offsetX: x, offsetY: y }, cell, describe) {
    this.#tooltip.hidden = cell === undefined;
    if (cell === undefined) return;
    fill(this.#tooltip, describe(cell));
    const { width } = this.#layout;
    const [left, right] = x < width / 2 ? [`${x + 14}px`, ""] : ["", `${width - x + 14}px`];
    Object.assign(this.#tooltip.style, { left, right, top: `${y + 14}px` });
  }
}

/** Groups stand side by side on shelves. The first on a shelf sets how many rows the others may have. */
function layOut(groups, width) {
  const cells = groups.reduce((sum, { members }) => sum + members.length, 0);
  const fitting = Math.floor(Math.sqrt(WANTED_PIXELS / Math.max(cells, 1)));
  const pitch = Math.min(Math.max(fitting, PITCH.least), PITCH.most);
  const stripPitch = STRIP * pitch + Math.ceil(pitch / 4);
  const across = Math.max(Math.floor(width / stripPitch), 1);
  const blocks = [];
  let [x, top, bottom, rows] = [Infinity, 0, 0, 1];
  for (const { title, members } of groups) {
    const hasTitle = blocks.length < TITLE.mostGroups;
    const strips = Math.ceil(members.length / STRIP);
    const least = hasTitle ? Math.min(Math.max(Math.round(TITLE.width / stripPitch), 1), across) : 1;
    const stripsAcross = () => Math.max(Math.ceil(strips / rows), least);
    if (x + stripsAcross() * stripPitch > width) {
      rows = Math.max(Math.ceil(strips / across), Math.min(Math.ceil(strips / least), MOST_ROWS_OF_A_NARROW_GROUP));
      [x, top] = [0, bottom + (hasTitle ? TITLE.height + 4 : pitch)];
    }
    const columns = stripsAcross() * STRIP;
    const block = {
      ...{ title, hasTitle, members, columns, x, y: top },
      width: stripsAcross() * stripPitch,
      height: Math.ceil(members.length / columns) * pitch,
      xOf: (index) => block.x + Math.floor((index % columns) / STRIP) * stripPitch + (index % STRIP) * pitch,
      yOf: (index) => block.y + Math.floor(index / columns) * pitch,
    };
    blocks.push(block);
    x += block.width + (hasTitle ? 10 : 0);
    bottom = Math.max(bottom, top + block.height);
  }
  return { width, height: bottom + 2, pitch, stripPitch, blocks };
}

function shortened(context, text, room) {
  const { width } = context.measureText(text);
  return width <= room ? text : `${text.slice(0, Math.floor((text.length * room) / width) - 2)}…`;
}
