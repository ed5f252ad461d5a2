// A text box for queries, which grows with its text and can offer completions.

import { element, fill, quiet } from "./dom.js";

const MAX_SUGGESTIONS = 50;

export class Editor {
  #list = element("ul.suggestions", { id: "suggestions", role: "listbox", hidden: true });
  #offer = null;
  #chosen = -1;
  #requests = 0;
  #isEdited = false;
  #options;

  /**
   * `complete(text, cursor)` resolves to null, or to `{from, to, items}`, where each item has a `text`, a
   * `kind`, and an `insert` to put between those positions. `onEdited` is called when the box is left after a change.
   */
  constructor(options) {
    const { label, value, placeholder, rows, onChange } = (this.#options = options);
    this.box = element("textarea", { ariaLabel: label, value, placeholder, rows, spellcheck: false });
    this.box.autocapitalize = "off";
    this.box.setAttribute("aria-controls", this.#list.id);
    this.box.oninput = () => {
      this.#isEdited = true;
      this.#grow();
      this.#suggest();
      onChange?.();
    };
    this.box.addEventListener("keydown", (event) => this.#onKey(event) && event.preventDefault());
    this.box.onclick = () => this.#close();
    this.box.onblur = () => {
      this.#close();
      if (this.#isEdited) options.onEdited();
      this.#isEdited = false;
    };
    this.#list.onmousedown = (event) => event.preventDefault(); // Keeps the focus in the box.
    this.node = element("div.editor", {}, this.box, this.#list);
    requestAnimationFrame(() => this.#grow());
  }

  get value() {
    return this.box.value.trim();
  }

  set value(text) {
    this.box.value = text;
    this.#grow();
  }

  #grow() {
    this.box.style.height = "auto";
    this.box.style.height = `${this.box.scrollHeight + 2}px`;
  }

  /** Returns whether the key was used. */
  #onKey({ key, ctrlKey, metaKey, shiftKey, isComposing }) {
    const count = this.#offer?.items.length;
    if (isComposing) return false;
    if (count && key === "ArrowDown") this.#choose((this.#chosen + 1) % count);
    else if (count && key === "ArrowUp") this.#choose((Math.max(this.#chosen, 0) + count - 1) % count);
    else if (count && key === "Escape") this.#close();
    else if (count && key === "Tab" && !shiftKey) this.#accept(Math.max(this.#chosen, 0));
    else if (count && key === "Enter" && this.#chosen >= 0) this.#accept(this.#chosen);
    else if (key === " " && ctrlKey) this.#suggest();
    else if (key === "Enter" && (ctrlKey || metaKey || (this.#options.enterRuns && !shiftKey))) {
      this.#close();
      this.#options.onRun();
    } else {
      if (["ArrowLeft", "ArrowRight", "Home", "End"].includes(key)) this.#close();
      return false;
    }
    return true;
  }

  async #suggest() {
    const mine = ++this.#requests;
    // Without completions the editor still works, and running the query shows what is wrong.
    const offer = await this.#options.complete?.(this.box.value, this.box.selectionStart).catch(() => null);
    if (mine !== this.#requests) return;
    if (!offer?.items.length) return this.#close();
    this.#offer = { ...offer, items: offer.items.slice(0, MAX_SUGGESTIONS) };
    this.#chosen = -1;
    const option = ({ text, kind }, index) =>
      element("li", { role: "option", onclick: () => this.#accept(index) }, element("code", {}, text), quiet(kind));
    fill(this.#list, this.#offer.items.map(option));
    const column = this.box.value.slice(0, offer.from).split("\n").at(-1).length;
    this.#list.style.setProperty("--column", column);
    this.#list.hidden = false;
  }

  #choose(index) {
    this.#chosen = index;
    [...this.#list.children].forEach((option, other) => (option.ariaSelected = other === index));
    this.#list.children[index].scrollIntoView({ block: "nearest" });
  }

  #accept(index) {
    const { from, to, items } = this.#offer;
    this.box.setSelectionRange(from, to);
    document.execCommand("insertText", false, items[index].insert); // Unlike setting the value, it can be undone.
    if (!items[index].insert.endsWith('="')) this.#close();
  }

  #close() {
    this.#requests++;
    this.#offer = null;
    this.#list.hidden = true;
  }
}
