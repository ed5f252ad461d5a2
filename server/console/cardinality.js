// The page of what costs the most, of what grew, and of what nobody reads.

import { get, request } from "./api.js";
import { Panel, button, card, copyButton, countColumn, element, figures, link, notice, notices, quiet, row, spacer, table } from "./dom.js";
import { formatBytes, formatCount, formatElapsed, formatTime, plural, selectorOf } from "./format.js";
import { linkTo, remember } from "./links.js";
import { TimePicker } from "./timepicker.js";

const TOP = 10;
const NOTABLE_SHARE_OF_LIMIT = 0.5;
const MAX_UNUSED = 1000;
const UNUSED_TITLE = "Metrics that nobody has queried";
// A weekly report has not run before then.
const ENOUGH_WATCHING_SECONDS = 7 * 86400;

export function cardinalityPage(state, signal) {
  const [limits, counts, disk, usage] = Array.from({ length: 4 }, () => new Panel(signal));
  const match = element("input.wide", { type: "search", ariaLabel: "Selector", placeholder: 'All series, or {job="x"}', value: state.match ?? "" });
  const times = new TimePicker({ range: "1d", ...state }, compare, ["range"]);
  const narrowed = (selector) => linkTo("cardinality", { ...times.state, match: selector });
  match.onchange = compare;

  function compare() {
    remember("cardinality", { ...times.state, match: match.value.trim(), start: state.start }, { replace: true });
    counts.load(async (loading) => {
      const [{ start, end }, selected] = [times.grid, { "match[]": match.value.trim() || undefined }];
      const [growth, top] = await Promise.all([
        get("console/growth", { ...selected, start, end }, loading),
        get("status/tsdb", { ...selected, limit: TOP, end: times.state.end ? end : undefined }, loading),
      ]);
      return [grown(growth, start, end, narrowed), ...costliest(top, narrowed)];
    });
  }
  compare();
  limits.load(async (loading) => {
    const [uses, refused] = await Promise.all([get("status/limits", {}, loading), refusals(loading).catch(unlessForbidden)]);
    return element("div.columns", {}, nearLimits(uses), refused);
  });
  const weigh = () => disk.load(async (loading) => diskShares(await get("console/disk", {}, loading), narrowed));
  usage.load((loading) => get("status/usage", { limit: MAX_UNUSED, start: state.start ?? 0 }, loading).then(unused, unlessForbidden));
  const onDisk = card("Disk by metric", row(button("Measure", weigh), quiet("It reads the files of a few recent hours.")), disk.node);
  return [row(match, quiet("Changes over"), times.nodes), counts.node, limits.node, onDisk, usage.node];
}

/** What is about the whole server is closed to a client with a view. */
function unlessForbidden(error) {
  if (error.status !== 403) throw error;
}

const nameColumn = (title, linkOf) => ({
  title,
  value: (item) => item.name,
  show: (item) => (linkOf ? link(linkOf(item.name), element("code", {}, item.name)) : element("code", {}, item.name)),
});

function grown(reply, start, end, narrowed) {
  const { data } = reply;
  const change = (item) => item.change;
  const signed = (item) => (change(item) > 0 ? "+" : "") + formatCount(change(item));
  const part = (name, items) => {
    const counts = [countColumn("Before", (item) => item.before), countColumn("After", (item) => item.after)];
    return table([name, ...counts, { title: "Change", value: change, show: signed, isNumber: true }], items, `${name.title}: no change.`);
  };
  const hour = (time) => formatTime(time).slice(0, 16);
  const totals = `${formatCount(data.before)} series in the hour around ${hour(start)}, and ${formatCount(data.after)} around ${hour(end)}. `;
  const isUnfinished = Math.floor(end / 3600) >= Math.floor(Date.now() / 3600000);
  const metrics = part(nameColumn("Series by metric", (metric) => narrowed(selectorOf(metric))), data.metrics);
  const jobs = part(nameColumn("Series by job", (job) => narrowed(`{job=${JSON.stringify(job)}}`)), data.jobs);
  const labels = part(nameColumn("Values by label"), data.labels);
  return card(
    "What grew",
    element("p", {}, totals, isUnfinished && quiet("This hour is not over, so it has seen fewer series come and go.")),
    notices(reply),
    element("div.columns", {}, element("div.stack", {}, jobs, metrics), labels),
  );
}

function diskShares({ data }, narrowed) {
  const share = (item) => item.size_bytes / data.bytes;
  const perRow = (item) => item.size_bytes / item.rows;
  const columns = [
    nameColumn("Metric", (metric) => narrowed(selectorOf(metric))),
    { title: "Share", value: share, show: (item) => `${(100 * share(item)).toFixed(1)}%`, isNumber: true, hasBar: true },
    { title: "Bytes a sample", value: perRow, show: (item) => perRow(item).toFixed(2), isNumber: true },
  ];
  return table(columns, data.metrics.map((item) => ({ ...item, name: item.metric })), "This server has no files of samples yet.");
}

async function refusals(signal) {
  const text = await (await request("metrics", { signal })).text();
  const counters = [...text.matchAll(/^promlake_ingest_refused_total\{reason="(\w+)"\} (\S+)/gm)];
  const items = counters.map(([, name, count]) => ({ name, count: Number(count) })).filter((item) => item.count > 0);
  const columns = [nameColumn("Reason"), countColumn("Samples", (item) => item.count, true)];
  return card("Refused since the server started", table(columns, items.sort((a, b) => b.count - a.count), "Nothing."));
}

/** For each limit, whoever is nearest to it, and all who are near. */
function nearLimits({ data }) {
  const share = (item) => item.series / item.limit;
  const isNearest = (item) => item === data.find((other) => other.setting === item.setting);
  const near = data.filter((item) => isNearest(item) || share(item) >= NOTABLE_SHARE_OF_LIMIT);
  const whose = (item) => (item.label ? `${item.label}=${JSON.stringify(item.value)}` : "The server");
  const columns = [
    { title: "Of", value: whose, show: (item) => element("code", {}, whose(item)) },
    countColumn("Active series", (item) => item.series),
    countColumn("Limit", (item) => item.limit),
    { title: "Used", value: share, show: (item) => `${Math.floor(100 * share(item))}%`, isNumber: true },
    { title: "Setting", value: (item) => item.setting, show: (item) => element("code", {}, item.setting) },
  ];
  const full = near.filter((item) => item.series >= item.limit);
  return card(
    "Limits on active series",
    full.map((item) => notice("warning", `${whose(item)} has reached ${item.setting}, so its new series are refused.`)),
    table(columns, near, "None applies here."),
  );
}

function costliest(reply, narrowed) {
  const { data } = reply;
  const count = (title) => countColumn(title, (item) => item.value, true);
  // To this page, since a query would count as a use.
  const metric = nameColumn("Metric", (name) => narrowed(selectorOf(name)));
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
      card("Metrics with the most series", table([metric, count("Series")], data.seriesCountByMetricName)),
      card("Labels with the most values", table([nameColumn("Label"), count("Values")], data.labelValueCountByLabelName)),
      card("Label pairs on the most series", table([nameColumn("Pair"), count("Series")], data.seriesCountByLabelValuePair)),
      card("Labels that take the most space", table([nameColumn("Label"), bytes], data.memoryInBytesByLabelName)),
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
