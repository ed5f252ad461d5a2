// Building blocks for pages. Everything from the server enters the page as text, never as markup.

import { formatCount } from "./format.js";

const ROWS_AT_A_TIME = 200;
// With more, a narrow screen shows each row as a block.
const MOST_NARROW_COLUMNS = 3;
// The order chosen for each table, by its titles, so that it outlasts a redraw.
const sorts = new Map();

export const forgetSorts = () => sorts.clear();

/** `element("a.mono", {href, onclick}, ...children)`. Empty children are skipped. */
export function element(spec, properties, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name === "style") Object.assign(node.style, value);
    else node[name] = value;
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

/** Runs `redraw`, after which the focus and the scrolling in `node` are where they were. */
export function keepingPlace(node, redraw) {
  const nameOf = (control) => control.tagName + (control.ariaLabel ?? control.textContent);
  const focused = node.contains(document.activeElement) && document.activeElement;
  const alike = () => [...node.querySelectorAll(focused.tagName)].filter((other) => nameOf(other) === nameOf(focused));
  const position = focused && alike().indexOf(focused);
  const scrolled = [...node.querySelectorAll(".scroll")].map((box) => box.scrollTop);
  redraw();
  node.querySelectorAll(".scroll").forEach((box, index) => (box.scrollTop = scrolled[index] ?? 0));
  if (focused) alike()[position]?.focus({ preventScroll: true });
}

export const link = (href, ...text) => element("a", { href }, ...text);
export const quiet = (...text) => element("span.quiet", {}, ...text);
export const row = (...children) => element("div.row", {}, ...children);
export const spacer = () => element("span.spacer");
export const badge = (kind, text) => element(`span.badge.${kind}`, {}, text);
export const button = (text, onclick, more) => element("button", { type: "button", onclick, ...more }, text);

/** Joined buttons of which one is pressed. `titles` has each choice's text. */
export function choices(titles, chosen, onChoose) {
  const names = Object.keys(titles);
  const mark = (name) => buttons.forEach((node, index) => (node.ariaPressed = names[index] === name));
  const buttons = names.map((name) => button(titles[name], () => (mark(name), onChoose(name))));
  mark(chosen);
  return element("div.joined", {}, buttons);
}

export function card(title, ...children) {
  return element("section.card", {}, title && element("h2", {}, title), ...children);
}

export function notice(kind, text) {
  return element(`pre.notice.${kind}`, { role: kind === "error" ? "alert" : "status" }, text);
}

export function notices(reply) {
  const of = (kind) => (reply[`${kind}s`] ?? []).map((text) => notice(kind, text));
  return [...of("warning"), ...of("info")];
}

export function figures(entries) {
  const figure = ([name, value]) => element("div", {}, element("strong", {}, value), quiet(name));
  return card(null, element("div.figures", {}, Object.entries(entries).map(figure)));
}

export function copyButton(label, getText) {
  const node = button(label, async () => {
    // navigator.clipboard exists only over HTTPS and on localhost.
    const holder = element("textarea", { value: getText(), style: { position: "fixed", opacity: 0 } });
    document.body.append(holder);
    holder.select();
    node.textContent = document.execCommand("copy") ? "Copied" : "Could not copy";
    holder.remove();
    node.focus();
    setTimeout(() => (node.textContent = label), 1500);
  });
  return node;
}

/** A label set as PromQL writes it. */
export function labelSet({ __name__: name, ...labels }) {
  const pair = ([key, value], index) => [
    index > 0 && ", ",
    element("span.label", {}, element("span", {}, `${key}=`), JSON.stringify(value)),
  ];
  return element("code", {}, name && element("b.label", {}, name), "{", Object.entries(labels).map(pair), "}");
}

/**
 * Each column has a `title` and a `value(item)` to sort by, and may have `show(item)`, `isNumber`, and
 * `hasBar` to draw the value against the largest.
 */
export function table(columns, items, whenEmpty = "Nothing to show.") {
  if (!items.length) return element("p.quiet", {}, whenEmpty);
  const sorted = [...items];
  const largest = columns.map((c) => c.hasBar && items.reduce((most, item) => Math.max(most, c.value(item)), 0));
  const body = element("tbody");
  const more = button("", () => draw(body.children.length + 5 * ROWS_AT_A_TIME));
  const classOf = (column) => (column.isNumber ? ".number" : "");

  const cell = (item) => (column, index) => {
    const width = largest[index] && `${(100 * column.value(item)) / largest[index]}%`;
    const bar = width && element("div.bar", { style: { width } });
    const node = element(`td${classOf(column)}`, {}, (column.show ?? column.value)(item), bar || null);
    node.dataset.title = column.title;
    return node;
  };
  function draw(count) {
    fill(body, sorted.slice(0, count).map((item) => element("tr", {}, columns.map(cell(item)))));
    more.hidden = count >= sorted.length;
    more.textContent = `Show more of the other ${formatCount(sorted.length - count)} rows`;
  }
  const key = JSON.stringify(columns.map((column) => column.title));
  function sort({ index, rises }) {
    headings.forEach((heading, other) => (heading.ariaSort = other !== index ? null : rises ? "ascending" : "descending"));
    const { value } = columns[index];
    sorted.sort((a, b) => (rises ? 1 : -1) * compare(value(a), value(b)));
  }
  function sortBy(index) {
    const { ariaSort } = headings[index];
    sorts.set(key, { index, rises: ariaSort ? ariaSort === "descending" : !columns[index].isNumber });
    sort(sorts.get(key));
    draw(body.children.length);
  }
  const headings = columns.map((column, index) => {
    const title = column.value && column.title && button(column.title, () => sortBy(index));
    return element(`th${classOf(column)}`, { scope: "col" }, title || (column.heading ?? column.title));
  });
  if (sorts.has(key)) sort(sorts.get(key));
  draw(ROWS_AT_A_TIME);
  const head = element("thead", {}, element("tr", {}, headings));
  const box = columns.length > MOST_NARROW_COLUMNS ? "div.scroll.stacks" : "div.scroll";
  return element(box, {}, element("table", {}, head, body), more);
}

export function countColumn(title, value, hasBar = false) {
  return { title, value, show: (item) => formatCount(value(item)), isNumber: true, hasBar };
}

const collator = new Intl.Collator("en", { numeric: true });

function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b || isNaN(b) - isNaN(a);
  return collator.compare(a ?? "", b ?? "");
}

/** A part of a page that is filled from the server. A later `load` cancels an earlier one. */
export class Panel {
  node = element("div.stack");
  #pageSignal;
  #controller = null;

  constructor(pageSignal) {
    this.#pageSignal = pageSignal;
  }

  get isLoading() {
    return this.#controller !== null;
  }

  /** Shows what `render(signal)` returns, or its error. */
  async load(render) {
    this.cancel();
    const controller = (this.#controller = new AbortController());
    const signal = AbortSignal.any([controller.signal, this.#pageSignal]);
    this.node.ariaBusy = "true";
    const content = await render(signal).catch((error) => notice("error", error.message));
    if (signal.aborted) return;
    this.cancel();
    keepingPlace(this.node, () => fill(this.node, content));
  }

  /** Calls `refresh` at intervals while the page is in sight and this panel is at rest. */
  repeat(intervalMs, refresh) {
    const timer = setInterval(() => document.hidden || this.isLoading || refresh(), intervalMs);
    this.#pageSignal.addEventListener("abort", () => clearInterval(timer));
  }

  cancel() {
    this.#controller?.abort();
    this.#controller = null;
    this.node.ariaBusy = "false";
  }
}
