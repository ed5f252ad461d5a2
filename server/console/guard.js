// The page of running, expensive and refused reads.

import { get, post } from "./api.js";
import { Panel, badge, button, card, choices, countColumn, element, quiet, row, spacer, table } from "./dom.js";
import { formatBytes, formatElapsed } from "./format.js";
import { linkTo, remember } from "./links.js";

const REFRESH_MS = 2000;
// As many as the server keeps, so that the totals leave none out.
const MAX_ENTRIES = 1000;
const SHOWN_CHARACTERS = 160;
const PAGE_OF_KIND = { query: "promql", query_range: "promql", rule: "promql", sql: "sql" };

const clientName = ({ client }) => [client.identity || client.address, client.user].filter(Boolean).join(" · ");
const dashboardName = ({ client }) => client.dashboardTitle || client.dashboard;
const panelName = ({ client }) => client.rule || client.panelTitle || (client.panel && `panel ${client.panel}`);
const askedFrom = (entry) => [dashboardName(entry), panelName(entry)].filter(Boolean).join(" › ");
// Two dashboards can have one title.
const dashboardAndId = ({ client: { dashboardTitle: title, dashboard: id } }) =>
  title && id ? `${title} (${id})` : title || id || "(no dashboard)";
const GROUPINGS = { query: null, client: clientName, dashboard: dashboardAndId };

export function guardPage(state, signal) {
  let by = Object.hasOwn(GROUPINGS, state.by) ? state.by : "query";
  const [running, totals, cancelling] = [new Panel(signal), new Panel(signal), new Panel(signal)];
  const tabs = choices({ query: "By query", client: "By client", dashboard: "By dashboard" }, by, choose);

  const cancel = ({ id }) => cancelling.load((loading) => post("admin/cancel_query", { id }, loading).then(showRunning));
  const showRunning = () =>
    running.load(async (loading) => runningTable((await get("status/running_queries", {}, loading)).data, cancel));
  const showTotals = () =>
    totals.load(async (loading) => {
      const lists = ["expensive", "refused"].map((name) => get(`status/${name}_queries`, { limit: MAX_ENTRIES }, loading));
      const [expensive, refused] = (await Promise.all(lists)).map((reply) => reply.data);
      return by === "query" ? byQuery(expensive, refused) : byGroup(by, expensive, refused);
    });
  function choose(chosen) {
    by = chosen;
    remember("guard", { by }, { replace: true });
    showTotals();
  }

  running.repeat(REFRESH_MS, showRunning);
  showRunning();
  choose(by);
  const controls = row(tabs, quiet("Reads seen in the last day. Cost is in seconds of work."), spacer(), button("Refresh", showTotals));
  return [card("Running now", cancelling.node, running.node), controls, totals.node];
}

const secondsColumn = (title, value, hasBar) => ({ title, value, show: (entry) => formatElapsed(value(entry)), isNumber: true, hasBar });

const WHO_AND_WHAT = [
  { title: "Query", value: (entry) => entry.query, show: queryCell },
  { title: "Client", value: clientName },
  { title: "Dashboard or rule", value: askedFrom, show: (entry) => element("div.long", {}, askedFrom(entry)) },
];

function queryCell({ kind, query }) {
  const text = query.length > SHOWN_CHARACTERS ? `${query.slice(0, SHOWN_CHARACTERS)}…` : query;
  const shown = element("code", { title: query }, text.replace(/\s+/g, " "));
  // The server shortens the longest texts, which then cannot be run.
  const page = !/… \([\d,]+ characters\)$/.test(query) && PAGE_OF_KIND[kind];
  const content = page ? element("a", { href: linkTo(page, { query }) }, shown) : shown;
  return element("div.query", {}, badge("quiet", kind), " ", content);
}

function runningTable(entries, cancel) {
  const memory = (entry) => entry.peakMemoryBytes;
  const columns = [
    ...WHO_AND_WHAT,
    secondsColumn("Running for", (entry) => entry.elapsedSeconds),
    countColumn("Series", (entry) => entry.seriesTouched),
    countColumn("Samples", (entry) => entry.samplesScanned),
    { title: "Memory", value: memory, show: (entry) => formatBytes(memory(entry)), isNumber: true },
    { title: "", show: (entry) => button("Cancel", () => cancel(entry), { ariaLabel: `Cancel read ${entry.id}` }) },
  ];
  // A team is told neither memory nor ids.
  return table(entries.every((entry) => "id" in entry) ? columns : columns.slice(0, -2), entries, "Nothing is running.");
}

function byQuery(expensive, refused) {
  const lastSeen = { title: "Last seen", value: (entry) => entry.lastSeen.slice(0, 19).replace("T", " "), isNumber: true };
  const costs = [
    countColumn("Runs", (entry) => entry.count),
    secondsColumn("Total cost", (entry) => entry.costSeconds, true),
    secondsColumn("Largest", (entry) => entry.maxCostSeconds),
  ];
  const reasons = [countColumn("Refusals", (entry) => entry.count, true), { title: "Reason", value: (entry) => entry.lastError }];
  return [
    card("Most refused", table([...WHO_AND_WHAT, ...reasons, lastSeen], refused, "Nothing was refused.")),
    card("Most expensive", table([...WHO_AND_WHAT, ...costs, lastSeen], expensive)),
  ];
}

function byGroup(by, expensive, refused) {
  const groups = new Map();
  function groupOf(entry) {
    const name = GROUPINGS[by](entry);
    return groups.get(name) ?? groups.set(name, { name, runs: 0, cost: 0, refusals: 0 }).get(name);
  }
  for (const entry of expensive) {
    groupOf(entry).runs += entry.count;
    groupOf(entry).cost += entry.costSeconds;
  }
  for (const entry of refused) groupOf(entry).refusals += entry.count;
  const columns = [
    { title: by === "client" ? "Client" : "Dashboard", value: (group) => group.name },
    countColumn("Runs", (group) => group.runs),
    secondsColumn("Total cost", (group) => group.cost, true),
    countColumn("Refusals", (group) => group.refusals, true),
  ];
  return card(`Totals by ${by}`, table(columns, [...groups.values()].sort((a, b) => b.cost - a.cost)));
}
