import { cardinalityPage } from "./cardinality.js";
import { fill, forgetSorts } from "./dom.js";
import { fleetPage } from "./fleet.js";
import { guardPage } from "./guard.js";
import { jobPage } from "./job.js";
import { currentPlace } from "./links.js";
import { nodePage } from "./node.js";
import { promqlPage } from "./promql.js";
import { rulesPage } from "./rules.js";
import { sqlPage } from "./sql.js";
import { teamsPage } from "./teams.js";

// Each takes its state from the address, and a signal that ends its work when it is left.
const PAGES = new Map([
  ["promql", promqlPage],
  ["sql", sqlPage],
  ["fleet", fleetPage],
  ["node", nodePage],
  ["job", jobPage],
  ["teams", teamsPage],
  ["cardinality", cardinalityPage],
  ["guard", guardPage],
  ["rules", rulesPage],
]);

// A page without a tab of its own is under the fleet's.
const tabs = new Map([...document.querySelectorAll("nav a")].map((tab) => [tab.hash.slice(2), tab]));
let leaving = new AbortController();
let shownName = null;

function show() {
  leaving.abort();
  leaving = new AbortController();
  forgetSorts();
  const { page, state } = currentPlace();
  shownName = PAGES.has(page) ? page : "promql";
  const shownTab = tabs.get(shownName) ?? tabs.get("fleet");
  for (const tab of tabs.values()) tab.ariaCurrent = tab === shownTab ? "page" : null;
  document.title = `${shownTab.textContent} · promlake`;
  fill(document.querySelector("main"), PAGES.get(shownName)(state, leaving.signal));
  document.querySelector("textarea")?.focus();
}

// A tab leads back to where its page was left.
addEventListener("click", () => tabs.has(shownName) && (tabs.get(shownName).hash = location.hash || "#/promql"), true);
addEventListener("hashchange", show);
show();
