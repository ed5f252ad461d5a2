// The PromQL page.

import { get, post } from "./api.js";
import { chart, linesOf } from "./chart.js";
import { promqlCompleter } from "./completion.js";
import { Panel, card, choices, copyButton, element, labelSet, notice, notices, quiet, row, spacer, table } from "./dom.js";
import { Editor } from "./editor.js";
import { formatCount, formatElapsed, formatTime, parseValue, plural } from "./format.js";
import { linkTo, remember } from "./links.js";
import { explained } from "./promql_errors.js";
import { runButtons } from "./running.js";
import { TimePicker } from "./timepicker.js";

// More would stall the browser. The server warns when it leaves some out.
const MAX_SERIES = { chart: 300, table: 10000 };
const PRICE_DELAY_MS = 350;
const TRUNCATED = "results truncated due to limit";

export function promqlPage(state, signal) {
  let view = state.view === "table" ? "table" : "chart";
  let priceTimer;
  const [result, price] = [new Panel(signal), new Panel(signal)];
  const { run, node: buttons } = runButtons(result, answer);
  const times = new TimePicker(state, run);
  const editor = new Editor({
    label: "PromQL query",
    value: state.query ?? "",
    placeholder: "A PromQL query. Enter runs it, Tab completes, Shift+Enter adds a line.",
    rows: 1,
    enterRuns: true,
    onRun: run,
    onEdited: () => signal.aborted || keep(),
    onChange: () => priceAfter(PRICE_DELAY_MS),
    complete: promqlCompleter(() => times.grid, signal),
  });
  const keep = () => remember("promql", { query: editor.value, view, ...times.state }, { replace: isOpening });
  price.node.classList.add("price");

  function choose(chosen) {
    view = chosen;
    times.isInstant = view === "table";
    run();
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
    if (!editor.value) return examples(loading);
    keep();
    const { endpoint, grid, parameters } = call();
    const started = performance.now();
    let reply;
    try {
      reply = await post(endpoint, { ...parameters, limit: MAX_SERIES[view] }, loading);
    } catch (error) {
      return explained(error, parameters.query);
    }
    const cut = `A ${view} shows only the first ${formatCount(MAX_SERIES[view])} series. Narrow the query, or use sum by or topk.`;
    reply.warnings = reply.warnings?.map((text) => (text === TRUNCATED ? cut : text));
    const { resultType, result: found } = reply.data;
    const series = ["scalar", "string"].includes(resultType) ? [{ metric: {}, value: found }] : found;
    const took = formatElapsed((performance.now() - started) / 1000);
    let content = element("p.quiet", {}, "No series match. Check the names, and the time range.");
    if (series.length) content = view === "chart" ? graph(series, grid) : instantTable(series);
    return [notices(reply), card(null, content, element("div.quiet", {}, `${formatCount(series.length)} series in ${took}`))];
  }

  function graph(series, grid) {
    const hasHistograms = series.some((one) => one.histograms);
    const hint = hasHistograms && notice("info", "A native histogram is drawn as its count. Try histogram_quantile.");
    return [hint, ...chart(linesOf(series), grid, (start, end) => times.zoom(start, end))];
  }

  let isOpening = true;
  choose(view);
  isOpening = false;
  const tabs = choices({ chart: "Chart", table: "Table" }, view, choose);
  const share = copyButton("Copy link", () => location.href);
  return [card(null, editor.node, row(buttons, tabs, ...times.nodes, price.node, spacer(), share)), result.node];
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

async function examples(signal) {
  const queries = (await get("console/examples", {}, signal)).data;
  const link = ([, query]) => element("a.mono", { href: linkTo("promql", { query }) }, query);
  const columns = [{ title: "To see", show: ([title]) => title }, { title: "Ask", show: link }];
  return card("Examples", table(columns, Object.entries(queries)));
}
