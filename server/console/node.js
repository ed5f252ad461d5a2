// One node's charts. The server writes their queries.

import { get, post } from "./api.js";
import { chart, linesOf } from "./chart.js";
import { Panel, card, copyButton, element, link, notice, notices, quiet, row, spacer } from "./dom.js";
import { formatDuration, formatTime } from "./format.js";
import { linkTo, remember } from "./links.js";
import { TimePicker } from "./timepicker.js";

const HOUR = 3600;
const BY_THE_HOUR = "Only hourly rollups are kept of some of this range, so the charts show the readings on whole hours.";

function onWholeHours({ start, end, step }) {
  const up = (seconds) => Math.ceil(seconds / HOUR) * HOUR;
  return { start: Math.floor(start / HOUR) * HOUR, end: up(end), step: up(step) };
}

export function nodePage({ cluster, node, ...state }, signal) {
  const charts = new Panel(signal);
  const times = new TimePicker(state, load, ["range", "start"]);
  const onMap = link("", "On the map");

  function load({ replace = false } = {}) {
    remember("node", { cluster, node, ...times.state }, { replace });
    onMap.href = linkTo("fleet", { cluster, node, end: times.state.end });
    charts.load(async (loading) => {
      const { grid } = times;
      try {
        return await chartCards(grid, false, loading);
      } catch (error) {
        if (!error.message.includes("only hourly rollups are kept")) throw error;
        return [notice("info", BY_THE_HOUR), await chartCards(onWholeHours(grid), true, loading)];
      }
    });
  }

  async function chartCards(grid, hourly, loading) {
    const queries = Object.entries((await get("console/node", { cluster, node, hourly }, loading)).data);
    const end = hourly ? formatTime(grid.end) : times.state.end;
    const shown = { range: formatDuration(grid.end - grid.start), end, step: hourly && formatDuration(grid.step) };
    const cardOf = ([title, query]) => chartCard(link(linkTo("promql", { query, ...shown }), title), query, grid, loading);
    return element("div.columns.node", {}, await Promise.all(queries.map(cardOf)));
  }

  async function chartCard(title, query, grid, loading) {
    const reply = await post("query_range", { query, ...grid }, loading);
    const lines = linesOf(reply.data.result);
    const zoom = (start, end) => times.zoom(start, end);
    const content = lines.length ? chart(lines, grid, zoom, { isCompact: true }) : element("p.quiet", {}, "None in this range.");
    return card(title, notices({ warnings: reply.warnings }), content);
  }

  load({ replace: true });
  const share = copyButton("Copy link", () => location.href);
  return [row(element("h1", {}, node), cluster && quiet(cluster), onMap, spacer(), times.nodes, share), charts.node];
}
