// The page with a cell for every GPU.

import { get } from "./api.js";
import { CellMap } from "./cell_map.js";
import { STATE_PAINTS, Scale, legend } from "./colours.js";
import { Panel, button, card, choices, copyButton, element, fill, keepingPlace, link, notices, quiet, row, table } from "./dom.js";
import { formatCount, formatTime, plural } from "./format.js";
import { Gpus } from "./gpus.js";
import { linkTo, remember } from "./links.js";
import { TimePicker } from "./timepicker.js";

const REFRESH_MS = 60000;
const COLOURINGS = { utilisation: "Utilisation", temperature: "Temperature", power: "Power", faults: "Faults" };
const FAULT_PAINTS = {
  serious: { colour: "var(--fault)", mark: "!", title: "a serious fault, or no reading" },
  minor: { colour: "var(--idle)", mark: "•", title: "a lesser fault" },
  none: { colour: "var(--free)", title: "no fault" },
};

export function whatToSend(metrics = ["DCGM_FI_DEV_GPU_UTIL"]) {
  return card(
    "No GPUs at this time",
    element("p", {}, `Send dcgm-exporter's metrics, with ${metrics.join(" or ")}, and turn on its Kubernetes mapping to name pods.`),
    element("p", {}, "From kube-state-metrics, kube_pod_owner names jobs. To see a simulated fleet, run promlake demo."),
  );
}

export function fleetPage(state, signal) {
  let colour = Object.hasOwn(COLOURINGS, state.colour) ? state.colour : "utilisation";
  let by = state.by ?? "team";
  let chosen = { cluster: state.cluster, node: state.node, gpu: state.gpu };
  let gpus = null;
  const status = new Panel(signal);
  const times = new TimePicker({ end: state.end }, load, []);
  const grouping = element("select", { ariaLabel: "Group by", onchange: () => ((by = grouping.value), draw()) });
  const search = element("input.wide", { type: "search", ariaLabel: "Search", placeholder: "Find a node, pod, job or team", oninput: draw });
  const map = new CellMap({ describe: (gpu) => summaryOf(gpus, gpu), onChoose: choose, signal });
  const [heading, details, attention] = [element("div.stack"), element("section.card.selected", { ariaLive: "polite" }), card()];
  const body = element("div.fleet", { hidden: true }, card(null, heading, map.node), element("div.stack", {}, details, attention));
  search.value = state.search ?? "";

  const keep = () => remember("fleet", { colour, by, search: search.value, end: times.state.end, ...chosen }, { replace: true });

  function load() {
    keep();
    status.load(async (loading) => {
      let reply;
      try {
        reply = await get("console/fleet", { time: times.state.end ? times.grid.end : undefined }, loading);
      } catch (error) {
        // The last map must not pass for this time's.
        if (!loading.aborted) body.hidden = true;
        throw error;
      }
      const isFirst = !gpus;
      gpus = new Gpus(reply.data);
      body.hidden = !gpus.count;
      const groupings = new Set(["team", "job", ...gpus.nodeLabels.map((name) => `label:${name}`), by]);
      fill(grouping, [...groupings].map((value) => element("option", { value }, `By ${value.replace(/^label:/, "")}`)));
      grouping.value = by;
      draw();
      showChosen({ scroll: isFirst });
      return [notices(reply), !gpus.count && whatToSend(reply.data.needs)];
    });
  }

  function draw() {
    keep();
    if (!gpus) return;
    const found = gpus.search(search.value.trim());
    const { scale, paints, paintOf } = colouring(gpus, colour);
    fill(heading, countsOf(gpus, found), legend(scale, paints));
    map.show(gpus.grouped(found, by), paintOf);
    keepingPlace(attention, () => fill(attention, element("h2", {}, "Needs attention"), troubles(gpus, found, choose)));
  }

  function choose(gpu) {
    chosen = gpus.place(gpu);
    showChosen({ scroll: true });
    keep();
  }

  function showChosen(options) {
    const gpu = gpus.find(chosen);
    map.mark(gpu, options);
    const hint = chosen.node ? `${chosen.node} has no such GPU at this time.` : "Choose a cell to see its GPU, node and job.";
    details.classList.toggle("selected", gpu >= 0);
    keepingPlace(details, () => fill(details, gpu < 0 ? quiet(hint) : detailsOf(gpus, gpu, times.state.end)));
  }

  status.repeat(REFRESH_MS, () => times.state.end || load());
  load();
  const colours = choices(COLOURINGS, colour, (name) => ((colour = name), draw()));
  const controls = row(search, grouping, colours, times.nodes, button("Refresh", load), copyButton("Copy link", () => location.href));
  return [controls, status.node, body];
}

function colouring(gpus, colour) {
  const { missing, unreadable } = STATE_PAINTS;
  if (colour === "faults") {
    const paintOf = (gpu) => {
      const [worst] = gpus.faults.get(gpu) ?? [];
      if (gpus.state(gpu) === "missing") return missing;
      if (worst?.isSerious || gpus.state(gpu) === "unreadable") return FAULT_PAINTS.serious;
      return worst ? FAULT_PAINTS.minor : FAULT_PAINTS.none;
    };
    return { paints: [...Object.values(FAULT_PAINTS), missing], paintOf };
  }
  const { percent, celsius, watts } = gpus.columns;
  if (colour === "utilisation") {
    const scale = new Scale("use", 0, 100, "%");
    return { scale, paints: Object.values(STATE_PAINTS), paintOf: (gpu) => STATE_PAINTS[gpus.state(gpu)] ?? scale.paintOf(percent[gpu]) };
  }
  const mostWatts = Math.ceil(watts.reduce((a, b) => Math.max(a, b), 1) / 100) * 100;
  const [values, scale] = colour === "power" ? [watts, new Scale("heat", 0, mostWatts, " W")] : [celsius, new Scale("heat", 30, 90, " °C")];
  const unknown = { ...unreadable, colour: "var(--reserved)" };
  const paintOf = (gpu) => (gpus.state(gpu) === "missing" ? missing : values[gpu] < 0 ? unknown : scale.paintOf(values[gpu]));
  return { scale, paints: [unknown, missing], paintOf };
}

function countsOf(gpus, found) {
  const counts = new Map();
  for (const gpu of found) counts.set(gpus.state(gpu), (counts.get(gpus.state(gpu)) ?? 0) + 1);
  const states = ["working", ...Object.keys(STATE_PAINTS)].filter((name) => counts.has(name));
  const total = (found.length < gpus.count ? `${formatCount(found.length)} of ` : "") + plural(gpus.count, "GPU");
  const parts = states.map((name) => `${formatCount(counts.get(name))} ${name}`).join(", ");
  return element("div.counts", {}, element("b", {}, total), quiet(` at ${formatTime(gpus.time)}${parts && ": "}${parts}`));
}

const nameOf = ({ node, gpu }) => `${node} GPU ${gpu}`;

/** Texts, the worst first. */
function problemsOf(gpus, gpu) {
  const isMissing = gpus.lastSeen.has(gpu);
  return [
    isMissing && `missing since ${formatTime(gpus.lastSeen.get(gpu)).slice(11, 16)}`,
    ...(gpus.faults.get(gpu) ?? []).map((fault) => fault.name),
    gpus.state(gpu) === "unreadable" && "no reading of its utilisation",
  ].filter(Boolean);
}

function readingsOf({ columns: { percent, celsius, watts } }, gpu) {
  const readings = [[percent[gpu], "%"], [celsius[gpu], " °C"], [watts[gpu], " W"]];
  return readings.filter(([value]) => value >= 0).map((reading) => reading.join("")).join(", ");
}

function summaryOf(gpus, gpu) {
  const lines = [readingsOf(gpus, gpu), ...gpus.holders(gpu).map(({ team, job }) => `${job} · ${team}`), ...problemsOf(gpus, gpu)];
  return [element("b", {}, nameOf(gpus.place(gpu))), lines.map((text) => element("div", {}, text))];
}

function detailsOf(gpus, gpu, end) {
  const place = gpus.place(gpu);
  const problems = problemsOf(gpus, gpu).join(", ");
  const holder = ({ team, job, pod }) => [
    ["Job", [link(linkTo("job", { team, job, node: place.node, gpu: place.gpu, end }), job), ` of ${team}`]],
    ["Pod", pod],
  ];
  const facts = [
    ["State", gpus.state(gpu)],
    ["Faults", problems && element("b.error", {}, problems)],
    ["Readings", readingsOf(gpus, gpu)],
    ["Node", link(linkTo("node", { cluster: place.cluster, node: place.node, end }), `Charts of ${place.node}`)],
    ...gpus.holders(gpu).flatMap(holder),
    ["Cluster", place.cluster],
    ["Model", gpus.model(gpu)],
  ];
  const entry = ([name, value]) => [element("dt", {}, name), element("dd", {}, value)];
  return [element("h2", {}, nameOf(place)), element("dl", {}, facts.filter(([, value]) => value).map(entry))];
}

function troubles(gpus, found, choose) {
  const rank = (gpu) => {
    const [worst] = gpus.faults.get(gpu) ?? [];
    return [worst?.isSerious, ["missing", "unreadable"].includes(gpus.state(gpu)), worst].findIndex(Boolean);
  };
  const columns = [
    { title: "GPU", show: (gpu) => button(nameOf(gpus.place(gpu)), () => choose(gpu), { className: "link" }) },
    { title: "Fault", show: (gpu) => problemsOf(gpus, gpu).join(", ") },
  ];
  const troubled = found.filter((gpu) => rank(gpu) >= 0).sort((a, b) => rank(a) - rank(b));
  return table(columns, troubled, "No GPU is missing or shows a fault.");
}
