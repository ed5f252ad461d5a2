// One job's GPUs over time, the laggards first, with job_report's evidence.

import { get } from "./api.js";
import { STATE_PAINTS, Scale, legend } from "./colours.js";
import { Panel, badge, button, card, copyButton, element, link, notice, notices, quiet, row, spacer, table } from "./dom.js";
import { formatCount, formatElapsed, formatTime, plural } from "./format.js";
import { linkTo, remember } from "./links.js";
import { TimePicker } from "./timepicker.js";

const GPUS = { atFirst: 100, most: 2000 };
const SCALE = new Scale("use", 0, 100, "%");
const IDLE = { colour: STATE_PAINTS.idle.colour, title: "idle" };
const NO_READING = { colour: STATE_PAINTS.free.colour, title: "not held, or no reading" };

const minuteOf = (seconds) => formatTime(seconds).slice(5, 16);

export function jobPage({ team, job, node, gpu, ...state }, signal) {
  const report = new Panel(signal);
  const times = new TimePicker({ range: "6h", ...state }, load, ["range", "start"]);
  const onMap = link("", "On the map");
  let limit = GPUS.atFirst;

  function load({ replace = false } = {}) {
    remember("job", { team, job, node, gpu, ...times.state }, { replace });
    onMap.href = linkTo("fleet", { search: job, by: "job", end: times.state.end });
    report.load(async (loading) => {
      const { start, end } = times.grid;
      const reply = await get("console/job", { team, job, start, end, limit }, loading);
      const { data } = reply;
      const canShowMore = data.report.length < Math.min(data.gpuCount, GPUS.most);
      const more = canShowMore && button("Show more", () => ((limit = GPUS.most), load()));
      const shown = data.report.length < data.gpuCount && row(quiet(`These are the first ${formatCount(data.report.length)}.`), more);
      const grid = gpuTable(data, times.state, (one) => one.node === node?.toLowerCase() && one.gpu === gpu);
      return [notices(reply), verdict(data), card(null, legend(SCALE, [IDLE, NO_READING]), grid, shown)];
    });
  }

  load({ replace: true });
  const share = copyButton("Copy link", () => location.href);
  return [row(element("h1", {}, job), quiet(`of ${team}`), onMap, spacer(), times.nodes, share), report.node];
}

function verdict({ report: [worst], gpuCount, stragglerCount }) {
  if (!stragglerCount) return notice("info", `No straggler among its ${plural(gpuCount, "GPU")} in this range.`);
  const [onset, until] = [worst.onset, worst.until].map((time) => minuteOf(Date.parse(time) / 1000));
  const which = `${plural(stragglerCount, "straggler")} among ${plural(gpuCount, "GPU")}.`;
  return notice("warning", `${which} ${worst.node} GPU ${worst.gpu} lagged from ${onset} to ${until}. Likely cause: ${worst.cause}.`);
}

function gpuTable({ report, percent, start, step }, times, isChosen) {
  const name = (one) => {
    const href = linkTo("node", { cluster: one.cluster, node: one.node, ...times });
    return element(isChosen(one) ? "div.short.chosen" : "div.short", {}, element("a", { href, title: one.pod }, one.node), ` GPU ${one.gpu}`);
  };
  const againstPeers = (title, column) => ({
    title,
    value: (one) => one[column] ?? NaN,
    show: (one) => one[column] !== null && [formatCount(one[column]), quiet(` / ${formatCount(one[`peer_${column}`])}`)],
    isNumber: true,
  });
  const errors = ({ xids, nvlink_errors: nvlink, infiniband_errors: infiniband }) =>
    [...xids.map((code) => `XID ${code}`), nvlink > 0 && `${formatCount(nvlink)} NVLink`, infiniband > 0 && `${formatCount(infiniband)} InfiniBand`]
      .filter(Boolean)
      .join(", ");
  const axis = element("div.axis", {}, [start, start + step * percent[0].length].map((time) => element("span", {}, minuteOf(time))));
  const columns = [
    { title: "GPU", value: (one) => one.rank, show: name },
    { title: "Utilisation", heading: axis, show: (one) => heatStrip(percent[one.rank - 1], start, step) },
    { title: "Likely cause", show: (one) => one.cause && badge("warning", one.cause) },
    { title: "Lagged", value: (one) => one.lag_seconds, show: (one) => one.lag_seconds > 0 && formatElapsed(one.lag_seconds), isNumber: true },
    againstPeers("Use % / peers", "utilisation"),
    againstPeers("MHz / peers", "clock_mhz"),
    againstPeers("°C / peers", "celsius"),
    { title: "Errors", value: errors },
  ];
  return table(columns, report);
}

/** One element, whose background has a band for each period. */
function heatStrip(percent, start, step) {
  const paintOf = (value) => (value === null ? NO_READING : value === 0 ? IDLE : SCALE.paintOf(value));
  const bands = percent.map((value, index) => `${paintOf(value).colour} 0 ${(100 * (index + 1)) / percent.length}%`);
  const strip = element("div.heat", { style: { background: `linear-gradient(to right, ${bands})` } });
  strip.onpointermove = ({ offsetX }) => {
    const index = Math.min(Math.floor((offsetX / strip.clientWidth) * percent.length), percent.length - 1);
    strip.title = `${minuteOf(start + index * step)}: ${percent[index] === null ? NO_READING.title : `${percent[index]}%`}`;
  };
  return strip;
}
