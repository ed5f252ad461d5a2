// GPU-hours by team, and the jobs that waste the most, from SQL's gpu_usage.

import { get, request, save } from "./api.js";
import { STATE_PAINTS, legend } from "./colours.js";
import { Panel, button, card, copyButton, element, figures, link, notices, row, spacer, table } from "./dom.js";
import { whatToSend } from "./fleet.js";
import { formatCount } from "./format.js";
import { linkTo, remember } from "./links.js";
import { TimePicker } from "./timepicker.js";

const PARTS = [
  { title: "used", colour: "var(--use-high)", hours: (one) => one.used_hours },
  { title: "the rest", colour: "var(--free)", hours: (one) => one.held_hours - one.used_hours - one.idle_hours - one.reserved_hours },
  { title: "reserved", colour: STATE_PAINTS.reserved.colour, hours: (one) => one.reserved_hours },
  { title: "idle", colour: STATE_PAINTS.idle.colour, hours: (one) => one.idle_hours },
];

const formatHours = (hours) => (hours < 100 ? hours.toFixed(1) : formatCount(hours));

export function teamsPage(state, signal) {
  const [usage, download] = [new Panel(signal), new Panel(signal)];
  const times = new TimePicker({ range: "1d", ...state }, load, ["range", "start"]);
  const span = ({ start, end } = times.grid) => ({ start, end });

  function load({ replace = false } = {}) {
    remember("teams", times.state, { replace });
    usage.load(async (loading) => {
      const reply = await get("console/teams", span(), loading);
      const { columns, rows } = reply.data;
      const items = rows.map((cells) => Object.fromEntries(columns.map((name, index) => [name, cells[index]])));
      return [notices(reply), items.length ? report(items, times.state) : whatToSend()];
    });
  }
  const saveCsv = () =>
    download.load(async (loading) => {
      const response = await request("api/v1/console/teams", { parameters: { ...span(), format: "csv" }, signal: loading });
      return notices(await save(response, "gpu-hours.csv"));
    });

  load({ replace: true });
  const share = copyButton("Copy link", () => location.href);
  return [row(times.nodes, spacer(), button("Download every job as CSV", saveCsv), share), download.node, usage.node];
}

function report(items, times) {
  const [totals, jobs] = [items.filter((one) => one.job === null), items.filter((one) => one.job !== null)];
  const sum = (name) => formatHours(totals.reduce((hours, one) => hours + one[`${name}_hours`], 0));
  const teams = totals.filter((one) => one.team !== null);
  const team = { title: "Team", value: (one) => one.team };
  const onMap = (one) => link(linkTo("fleet", { search: one.team, by: "job", end: times.end }), one.team);
  const job = { title: "Job", value: (one) => one.job, show: (one) => link(linkTo("job", { team: one.team, job: one.job, ...times }), one.job) };
  return [
    figures({ "GPU-hours held": sum("held"), used: sum("used"), idle: sum("idle"), reserved: sum("reserved"), free: sum("free") }),
    card("Teams", legend(null, PARTS), table([{ ...team, show: onMap }, ...hourColumns(teams)], teams, "No pod held a GPU.")),
    card("The most wasteful jobs", table([job, team, ...hourColumns(jobs)], jobs, "No pod held a GPU.")),
  ];
}

function hourColumns(items) {
  const most = items.reduce((hours, one) => Math.max(hours, one.held_hours), 0);
  const hours = (title, name) => ({ title, value: (one) => one[name], show: (one) => formatHours(one[name]), isNumber: true });
  const share = (one) => one.used_hours / one.held_hours || 0;
  const part = (one) => (each) => element("span", { style: { background: each.colour, width: `${(100 * Math.max(each.hours(one), 0)) / most}%` } });
  return [
    hours("Held", "held_hours"),
    hours("Used", "used_hours"),
    hours("Idle", "idle_hours"),
    { title: "Used of held", value: share, show: (one) => `${Math.round(100 * share(one))}%`, isNumber: true },
    { title: "", show: (one) => element("div.hours", {}, PARTS.map(part(one))) },
  ];
}
