// The page of what costs the most, and of what nobody reads.

import { get } from "./api.js";
import { Panel, card, copyButton, countColumn, element, figures, notice, notices, quiet, row, spacer, table } from "./dom.js";
import { formatBytes, formatCount, formatElapsed, formatTime, plural, selectorOf } from "./format.js";
import { linkTo } from "./links.js";

const TOP = 10;
const NOTABLE_SHARE_OF_LIMIT = 0.5;
const MAX_UNUSED = 1000;
const UNUSED_TITLE = "Metrics that nobody has queried";
// A weekly report has not run before then.
const ENOUGH_WATCHING_SECONDS = 7 * 86400;

export function cardinalityPage(state, signal) {
  const [limits, costs, usage] = [new Panel(signal), new Panel(signal), new Panel(signal)];
  limits.load(async (loading) => nearLimits(await get("status/limits", {}, loading)));
  costs.load(async (loading) => costliest(await get("status/tsdb", { limit: TOP }, loading)));
  usage.load(async (loading) => unused(await get("status/usage", { limit: MAX_UNUSED, start: state.start ?? 0 }, loading)));
  return [limits.node, costs.node, usage.node];
}

function nearLimits({ data }) {
  const near = data.filter((item) => item.series >= NOTABLE_SHARE_OF_LIMIT * item.limit);
  const whose = (item) => (item.label ? `${item.label}=${JSON.stringify(item.value)}` : "The server");
  const columns = [
    { title: "Of", value: whose, show: (item) => element("code", {}, whose(item)) },
    countColumn("Active series", (item) => item.series),
    countColumn("Limit", (item) => item.limit),
    { title: "Setting", value: (item) => item.setting, show: (item) => element("code", {}, item.setting) },
  ];
  const full = near.filter((item) => item.series >= item.limit);
  return (
    near.length > 0 &&
    card(
      "Near a limit on active series",
      full.map((item) => notice("warning", `${whose(item)} has reached ${item.setting}, so its new series are refused.`)),
      table(columns, near),
    )
  );
}

function costliest(reply) {
  const { data } = reply;
  const name = (title) => ({ title, value: (item) => item.name, show: (item) => element("code", {}, item.name) });
  const count = (title) => countColumn(title, (item) => item.value, true);
  const link = (item) => {
    const href = linkTo("promql", { query: `count by (job) (${selectorOf(item.name)})` });
    return element("a.mono", { href }, item.name);
  };
  const bytes = { ...count("Text"), show: (item) => formatBytes(item.value) };
  return [
    notices(reply),
    figures({
      "active series": formatCount(data.headStats.numSeries),
      "label pairs": formatCount(data.headStats.numLabelPairs),
    }),
    element(
      "div.columns",
      {},
      card("Metrics with the most series", table([{ ...name("Metric"), show: link }, count("Series")], data.seriesCountByMetricName)),
      card("Labels with the most values", table([name("Label"), count("Values")], data.labelValueCountByLabelName)),
      card("Label pairs on the most series", table([name("Pair"), count("Series")], data.seriesCountByLabelValuePair)),
      card("Labels that take the most space", table([name("Label"), bytes], data.memoryInBytesByLabelName)),
    ),
  ];
}

function unused(reply) {
  const { data } = reply;
  if (!data.isKnown) return card(UNUSED_TITLE, notices(reply), data.readsOfEverything.slice(0, 1).map(readOfEverything));
  const chosen = new Set();
  const rule = element("pre.snippet", {}, dropRule(chosen));
  function checkbox({ metric }) {
    const onchange = ({ target }) => {
      chosen[target.checked ? "add" : "delete"](metric);
      rule.textContent = dropRule(chosen);
    };
    const box = element("input", { type: "checkbox", checked: chosen.has(metric), onchange });
    // No link: following one would count as a use.
    return element("label", {}, box, " ", element("code", {}, metric));
  }
  const columns = [
    { title: "Metric", value: (item) => item.metric, show: checkbox },
    countColumn("Series", (item) => item.series, true),
  ];
  const summary =
    `${formatCount(data.unusedMetrics)} of ${plural(data.metrics, "metric")}, with ` +
    `${formatCount(data.unusedSeries)} series, were not read by any query, rule or SQL statement. ` +
    `Watched for ${formatElapsed(data.watchedSeconds)}, since ${formatTime(data.since)}.` +
    (data.unused.length < data.unusedMetrics ? ` These are the largest ${formatCount(data.unused.length)}.` : "");
  const tooSoon = "This is less than a week of watching: dashboards and reports that are opened rarely are missing.";
  const heading = row(quiet("To drop the ticked ones, add this to remote_write:"), spacer(), copyButton("Copy", () => rule.textContent));
  return card(
    UNUSED_TITLE,
    element("p", {}, summary),
    notices(reply),
    data.watchedSeconds < ENOUGH_WATCHING_SECONDS && notice("warning", tooSoon),
    data.unused.length > 0 && element("div.columns", {}, table(columns, data.unused), element("div.stack", {}, heading, rule)),
  );
}

function readOfEverything({ query, time }) {
  const href = linkTo("cardinality", { start: (time + 0.001).toFixed(3) });
  return [
    notice("warning", `None is listed, since a read at ${formatTime(time)} may have used every metric: ${query}`),
    element("p", {}, element("a", { href }, "Count only the reads after it")),
  ];
}

function dropRule(metrics) {
  if (!metrics.size) return "# Tick the metrics to drop.";
  const pattern = [...metrics].map((name) => name.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&")).join("|");
  // JSON's strings are YAML's too, once what YAML takes for a line break or a control is escaped.
  const escape = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const regex = JSON.stringify(pattern).replace(/[\x7f-\x9f\u2028\u2029\ufffe\uffff]/g, escape);
  return `write_relabel_configs:\n  - action: drop\n    source_labels: [__name__]\n    regex: ${regex}\n`;
}
