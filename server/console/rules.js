// The page of alerts and rules.

import { get } from "./api.js";
import { Panel, badge, button, card, element, figures, fill, labelSet, link, notice, quiet, row, spacer, table } from "./dom.js";
import { formatCount, formatDuration, formatElapsed, formatValue, parseValue } from "./format.js";
import { linkTo, remember } from "./links.js";

const KIND_OF_STATE = { firing: "error", pending: "warning", inactive: "good" };
const REFRESH_MS = 10000;

export function rulesPage(state, signal) {
  const panel = new Panel(signal);
  const filter = element("input", { type: "search", ariaLabel: "Filter", placeholder: "Filter by name or label", size: 30 });
  let groups = [];
  function draw() {
    if (!groups.length) return card("No rules are loaded", quiet("Start the server with --rules FILE, or --fleet-rules."));
    const opened = new Map([...panel.node.querySelectorAll("details")].map((node) => [node.dataset.rule, node.open]));
    const content = element("div.stack", {}, totals(groups), matching(groups, filter.value));
    for (const node of content.querySelectorAll("details")) node.open = opened.get(node.dataset.rule) ?? node.open;
    return content;
  }
  filter.value = state.filter ?? "";
  filter.oninput = () => {
    remember("rules", { filter: filter.value }, { replace: true });
    fill(panel.node, draw());
  };
  const refresh = () =>
    panel.load(async (loading) => {
      ({ groups } = (await get("rules", {}, loading)).data);
      return draw();
    });
  panel.repeat(REFRESH_MS, refresh);
  refresh();
  return [row(filter, spacer(), button("Refresh", refresh)), panel.node];
}

function totals(groups) {
  const rules = groups.flatMap((group) => group.rules);
  const alerts = rules.flatMap((rule) => rule.alerts ?? []);
  return figures({
    "alerts firing": formatCount(alerts.filter((alert) => alert.state === "firing").length),
    "alerts pending": formatCount(alerts.filter((alert) => alert.state === "pending").length),
    rules: formatCount(rules.length),
    "rules failing": formatCount(rules.filter((rule) => rule.health === "err").length),
  });
}

function matching(groups, text) {
  // As the page shows them, and also without the quotes.
  const textOf = (labels = {}) => Object.entries(labels).map(([name, value]) => `${name}=${JSON.stringify(value)} ${name}=${value}`);
  const words = text.toLowerCase().split(/[\s,{}]+/);
  function has(...parts) {
    const all = parts.flat().join(" ").toLowerCase();
    return words.every((word) => all.includes(word));
  }
  const alerts = groups.flatMap((group) =>
    group.rules.flatMap((rule) =>
      (rule.alerts ?? [])
        .filter((alert) => has(group.name, textOf(alert.labels), alert.annotations.summary))
        .map((alert) => ({ ...alert, query: rule.query })),
    ),
  );
  alerts.sort((a, b) => a.state.localeCompare(b.state) || b.activeAt.localeCompare(a.activeAt));
  const cards = groups.map((group) => {
    const rules = group.rules.filter((rule) => has(group.name, rule.name, textOf(rule.labels)));
    const timing = `${group.file} · every ${formatDuration(group.interval)} · took ${formatElapsed(group.evaluationTime)}`;
    return rules.length > 0 && card(group.name, quiet(timing), rules.map((rule) => ruleDetails(group, rule, text)));
  });
  return [card("Active alerts", alertTable(alerts)), cards];
}

function alertTable(alerts) {
  const age = (alert) => Math.max(Date.now() - Date.parse(alert.activeAt), 0) / 1000;
  const value = (alert) => parseValue(alert.value);
  const about = ({ labels: { alertname, ...labels }, annotations }) => [
    annotations.summary && element("div", {}, annotations.summary),
    labelSet(labels),
  ];
  const columns = [
    { title: "State", value: (alert) => alert.state, show: (alert) => badge(KIND_OF_STATE[alert.state], alert.state) },
    { title: "Alert", value: (alert) => alert.labels.alertname, show: alertLinks },
    { title: "About", show: about },
    { title: "Value", value, show: (alert) => formatValue(value(alert)), isNumber: true },
    { title: "Active for", value: age, show: (alert) => formatElapsed(age(alert)), isNumber: true },
  ];
  return table(columns, alerts, "None.");
}

/** The shipped alerts name a GPU by `node` and `gpu`, and a job by `namespace` and `owner_name`. */
function alertLinks({ query, labels: { alertname, cluster, node, gpu, namespace: team, owner_name: job } }) {
  const links = [
    team && job && link(linkTo("job", { team, job, node, gpu }), "Job"),
    node && link(linkTo("fleet", { colour: "faults", cluster, node, gpu }), gpu ? "GPU" : "Node"),
    link(linkTo("promql", { query }), "Chart"),
    link(linkTo("rules", { filter: alertname }), "Rule"),
  ];
  return [alertname, element("div.links", {}, links)];
}

function ruleDetails(group, rule, soughtName) {
  const state = rule.type === "alerting" ? badge(KIND_OF_STATE[rule.state] ?? "quiet", rule.state) : badge("info", "recording");
  const failing = rule.health === "err" && badge("error", "failing");
  const annotation = ([name, text]) => element("div", {}, quiet(`${name}: `), text);
  const details = element(
    "details",
    { open: Boolean(failing) || rule.name === soughtName },
    element("summary", {}, element("code", {}, rule.name), " ", state, " ", failing),
    rule.lastError && notice("error", rule.lastError),
    element("pre.snippet", {}, element("a", { href: linkTo("promql", { query: rule.query }) }, rule.query)),
    rule.duration > 0 && annotation(["for", formatDuration(rule.duration)]),
    Object.keys(rule.labels ?? {}).length > 0 && annotation(["labels", labelSet(rule.labels)]),
    Object.entries(rule.annotations ?? {}).map(annotation),
  );
  details.dataset.rule = JSON.stringify([group.file, group.name, group.rules.indexOf(rule)]);
  return details;
}
