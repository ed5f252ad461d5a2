import { button, element, fill, quiet } from "./dom.js";

/**
 * Buttons that load `render` into a panel, and stop it. They are two, since leaving a field also starts a
 * run, just before the click that was meant to.
 */
export function runButtons(panel, render) {
  const stop = button("Stop", () => {
    panel.cancel();
    fill(panel.node, quiet("Stopped."));
    start.focus();
    stop.disabled = true;
  });
  const start = button("Run", run, { className: "primary" });
  async function run() {
    stop.disabled = false;
    await panel.load(render);
    stop.disabled = !panel.isLoading;
  }
  return { run, node: element("div.joined", {}, start, stop) };
}
