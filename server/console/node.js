// One node's charts. The server writes their queries.

import { get, post } from "./api.js";
import { chart, linesOf } from "./chart.js";
import { Panel, card, copyButton, element, link, notices, quiet, row, spacer } from "./dom.js";
import { formatDuration } from "./format.js";
import { linkTo, remember } from "./links.js";
import { TimePicker } from "./timepicker.js";

export function nodePage({ cluster, node, ...state }, signal) {
  const charts = new Panel(signal);
  const times = new TimePicker(state, load, ["range", "start"]);

  function load({ replace = false } = {}) {
    remember("node", { cluster, node, ...times.state }, { replace });
    charts.load(async (loading) => {
      const { grid } = times;
      const queries = Object.entries((await get("console/node", { cluster, node }, loading)).data);
      const cards = await Promise.all(queries.map(([title, query]) => chartCard(title, query, grid, loading)));
      return element("div.columns.node", {}, cards);
    });
  }

  async function chartCard(title, query, grid, loading) {
    const reply = await post("query_range", { query, ...grid }, loading);
    const lines = linesOf(reply.data.result);
    const zoom = (start, end) => times.zoom(start, end);
    const content = lines.length ? chart(lines, grid, zoom, { isCompact: true }) : element("p.quiet", {}, "None in this range.");
    return card(link(linkTo("promql", { query, ...times.state, range: formatDuration(grid.end - grid.start), from: "" }), title), notices({ warnings: reply.warnings }), content);
  }

  load({ replace: true });
  const onMap = link(linkTo("fleet", { cluster, node, end: state.end }), "On the map");
  const share = copyButton("Copy link", () => location.href);
  return [row(element("h1", {}, node), cluster && quiet(cluster), onMap, spacer(), times.nodes, share), charts.node];
}
