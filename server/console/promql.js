// The PromQL page.

import { post } from "./api.js";
import { chart } from "./chart.js";
import { promqlCompleter } from "./completion.js";
import { Panel, button, card, copyButton, element, labelSet, notice, notices, quiet, row, spacer, table } from "./dom.js";
import { Editor } from "./editor.js";
import { formatCount, formatElapsed, formatTime, parseValue, plural } from "./format.js";
import { linkTo, remember } from "./links.js";
import { EXAMPLES } from "./promql_examples.js";
import { runButton } from "./running.js";
import { TimePicker } from "./timepicker.js";

// More would stall the browser. The server warns when it leaves some out.
const MAX_SERIES = { chart: 300, table: 10000 };
const PRICE_DELAY_MS = 350;

export function promqlPage(state, signal) {
  let view = state.view === "table" ? "table" : "chart";
  let priceTimer;
  const [result, price] = [new Panel(signal), new Panel(signal)];
  const run = runButton(result, answer);
  const times = new TimePicker(state, () => run.run());
  const editor = new Editor({
    label: "PromQL query",
    value: state.query ?? "",
    placeholder: "A PromQL query. Enter runs it, Tab completes, Shift+Enter adds a line.",
    rows: 1,
    enterRuns: true,
    onRun: () => run.run(),
    onChange: () => priceAfter(PRICE_DELAY_MS),
    complete: promqlCompleter(() => times.grid, signal),
  });
  const tabs = { chart: button("Chart", () => choose("chart")), table: button("Table", () => choose("table")) };
  price.node.classList.add("price");

  function choose(chosen) {
    view = chosen;
    for (const [name, tab] of Object.entries(tabs)) tab.ariaPressed = name === view;
    times.isInstant = view === "table";
    run.run();
  }

  function call() {
    const { grid } = times;
    const [endpoint, when] = view === "chart" ? ["query_range", grid] : ["query", { time: grid.end }];
    return { endpoint, grid, parameters: { query: editor.value, ...when } };
  }

  function priceAfter(delayMs) {
    clearTimeout(priceTimer);
    priceTimer = setTimeout(() => price.load(estimate), delayMs);
  }

  async function estimate(loading) {
    if (!editor.value) return null;
    try {
      const { endpoint, parameters } = call();
      const { data } = await post(`${endpoint}_cost`, parameters, loading);
      const text = `Reads about ${formatCount(data.seriesTouched)} series, ${plural(data.samplesScanned, "sample")}`;
      return data.refusal ? element("span.warning", { title: data.refusal }, `${text}: over a limit`) : quiet(text);
    } catch (error) {
      // A query that is half typed is no error yet.
      return element("span.quiet", { title: error.message }, error.status === 400 ? "Not a valid query yet" : "No estimate");
    }
  }

  async function answer(loading) {
    priceAfter(0);
    if (!editor.value) return examples();
    remember("promql", { query: editor.value, view, ...times.state }, { replace: isOpening });
    const { endpoint, grid, parameters } = call();
    const started = performance.now();
    const reply = await post(endpoint, { ...parameters, limit: MAX_SERIES[view] }, loading);
    const { resultType, result: found } = reply.data;
    const series = ["scalar", "string"].includes(resultType) ? [{ metric: {}, value: found }] : found;
    const took = formatElapsed((performance.now() - started) / 1000);
    let content = element("p.quiet", {}, "No series match. Check the names, and the time range.");
    if (series.length) content = view === "chart" ? graph(series, grid) : instantTable(series);
    return [notices(reply), card(null, content, element("div.quiet", {}, `${formatCount(series.length)} series in ${took}`))];
  }

  function graph(series, grid) {
    const lines = series.map(({ metric, values = [], histograms = [] }) => ({
      labels: metric,
      points: [...values, ...histograms.map(([time, { count }]) => [time, count])]
        .map(([time, text]) => [time, parseValue(text)])
        .sort(([a], [b]) => a - b),
    }));
    const hasHistograms = series.some((one) => one.histograms);
    const hint = hasHistograms && notice("info", "A native histogram is drawn as its count. Try histogram_quantile.");
    return [hint, ...chart(lines, grid, (start, end) => times.zoom(start, end))];
  }

  let isOpening = true;
  choose(view);
  isOpening = false;
  const joinedTabs = element("div.joined", {}, Object.values(tabs));
  const share = copyButton("Copy link", () => location.href);
  return [card(null, editor.node, row(run, joinedTabs, ...times.nodes, price.node, spacer(), share)), result.node];
}

function instantTable(series) {
  const textOf = (value) => (typeof value === "string" ? value : `count ${value.count}, sum ${value.sum}`);
  const pointOf = (one) => one.value ?? one.histogram;
  const pointsOf = (one) => [...(one.values ?? []), ...(one.histograms ?? [])];
  const show = (one) =>
    pointOf(one)
      ? textOf(pointOf(one)[1])
      : element("pre", {}, pointsOf(one).map(([time, value]) => `${textOf(value)} at ${formatTime(time)}`).join("\n"));
  const columns = [
    { title: "Series", value: (one) => JSON.stringify(one.metric), show: (one) => labelSet(one.metric) },
    { title: "Value", value: (one) => parseValue(textOf((pointOf(one) ?? pointsOf(one).at(-1))[1])), show, isNumber: true },
  ];
  return table(columns, series);
}

function examples() {
  const link = ([, query]) => element("a.mono", { href: linkTo("promql", { query }) }, query);
  const columns = [{ title: "To see", show: ([title]) => title }, { title: "Ask", show: link }];
  return card("Examples", table(columns, Object.entries(EXAMPLES)));
}
