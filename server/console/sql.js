// The SQL page.

import { request, save } from "./api.js";
import { Panel, button, card, copyButton, element, fill, forgetSorts, notices, quiet, row, spacer, table } from "./dom.js";
import { Editor } from "./editor.js";
import { formatElapsed, plural } from "./format.js";
import { linkTo, remember } from "./links.js";
import { runButtons } from "./running.js";
import { EXAMPLES } from "./sql_examples.js";

// A download has only the server's limit.
const MAX_ROWS = 5000;
const LONG_CELL_CHARACTERS = 48;
const REFERENCE = {
  samples: "metric, labels, ts, value, date, hour, series_id. Also: series, histograms, exemplars, metadata",
  "samples_between(start, end)": "The same, reading only that range",
  "metric_table(metric, start, end)": "One metric, with its labels as columns",
  "counter_steps(metric, start, end)": "Each sample's increase, across resets, and the seconds since the last",
  "promql(query, start, end, step)": "A range query's result",
  "gpu_usage(start, end)": "Each GPU, holder and hour: time held, used and idle, and energy",
  "job_report(team, job, start, end)": "A job's GPUs, stragglers first, with the likely cause",
  "increase(value, ts), rate(value, ts)": "Aggregates over one series of a counter; several are an error",
  "bucket(ts, '5 minutes')": "The start of a time bucket",
};

export function sqlPage(state, signal) {
  const [result, download] = [new Panel(signal), new Panel(signal)];
  const { run, node: buttons } = runButtons(result, answer);
  let lastRun;
  const editor = new Editor({
    label: "SQL query",
    value: state.query ?? "",
    placeholder: "One SELECT statement. Ctrl+Enter runs it.",
    rows: 5,
    onRun: run,
    onEdited: () => signal.aborted || keep(),
  });
  const keep = () => remember("sql", { query: editor.value }, { replace: isOpening });
  const send = (parameters, loading) =>
    request("api/v1/sql", { method: "POST", parameters: { query: editor.value, ...parameters }, signal: loading });

  async function answer(loading) {
    if (!download.isLoading) fill(download.node); // Its notes were about an earlier query.
    if (!editor.value) return null;
    keep();
    if (editor.value !== lastRun) forgetSorts(); // A new statement may have an order of its own.
    lastRun = editor.value;
    const started = performance.now();
    const reply = JSON.parse(await (await send({ limit: MAX_ROWS }, loading)).text(), keepLongIntegers);
    const { columns, rows, truncated } = reply.data;
    const summary = `${plural(rows.length, "row")} in ${formatElapsed((performance.now() - started) / 1000)}`;
    const grid = table(columns.map((title, index) => resultColumn(title, index, rows)), rows, "No rows.");
    grid.classList.add("mono");
    grid.classList.remove("stacks");
    const hint = truncated && rows.length === MAX_ROWS && "; a download has more";
    return [notices(reply), card(null, grid, element("div.quiet", {}, summary, hint))];
  }

  const saveAs = (format) =>
    download.load(async (loading) => notices(await save(await send({ format }, loading), `result.${format}`)));
  const formats = ["CSV", "JSON", "Parquet"].map((name) => button(name, () => saveAs(name.toLowerCase())));
  const share = copyButton("Copy link", () => location.href);
  const controls = row(buttons, spacer(), quiet("Download"), element("div.joined", {}, formats), share);
  let isOpening = true;
  run();
  isOpening = false;
  return [card(null, editor.node, controls), download.node, result.node, help()];
}

/** JavaScript would round an integer past 2^53. */
function keepLongIntegers(key, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return isRounded ? context.source : value;
}

function resultColumn(title, index, rows) {
  const value = ({ [index]: cell }) => (cell !== null && typeof cell === "object" ? JSON.stringify(cell) : cell);
  // Only long cells wrap, so that a column of labels leaves room for the others.
  const cell = (text) => element(text.length > LONG_CELL_CHARACTERS ? "div.long" : "div.short", {}, text);
  const show = (cells) => (cells[index] === null ? quiet("NULL") : cell(String(value(cells))));
  return { title, value, show, isNumber: rows.some((cells) => typeof cells[index] === "number") };
}

function help() {
  const example = ([title, query]) => element("div", {}, element("a", { href: linkTo("sql", { query }) }, title));
  const entry = ([name, text]) => element("div", {}, element("code", {}, name), element("div.quiet", {}, text));
  return element(
    "div.columns",
    {},
    card("Examples", Object.entries(EXAMPLES).map(example)),
    card("Views and macros", Object.entries(REFERENCE).map(entry)),
  );
}
