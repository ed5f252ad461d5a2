// The reply of console/fleet, in which a GPU is a position in columns. The server has decided what each one is.

const textAt = ({ values, codes }, row) => values[codes[row]];

export class Gpus {
  #data;
  #firstHoldings;

  constructor(data) {
    this.#data = data;
    this.time = data.time;
    this.columns = data.gpus;
    this.count = data.gpus.node.length;
    this.nodeLabels = Object.keys(data.nodeLabels);
    this.#firstHoldings = new Int32Array(this.count + 1);
    data.gpus.holders.forEach((count, gpu) => (this.#firstHoldings[gpu + 1] = this.#firstHoldings[gpu] + count));
    this.lastSeen = new Map(data.missing.gpus.map((gpu, index) => [gpu, data.missing.lastSeen[index]]));
    /** Of each GPU that has any, the worst first. */
    this.faults = new Map();
    for (const { gpus, ...fault } of data.faults) {
      for (const gpu of gpus) this.faults.set(gpu, [...(this.faults.get(gpu) ?? []), fault]);
    }
  }

  state(gpu) {
    return this.#data.states[this.columns.state[gpu]];
  }

  model(gpu) {
    return textAt(this.columns.model, gpu);
  }

  place(gpu) {
    const [{ cluster, node }, row] = [this.#data.nodes, this.columns.node[gpu]];
    return { cluster: textAt(cluster, row), node: textAt(node, row), gpu: textAt(this.columns.index, gpu) };
  }

  holders(gpu) {
    return this.#data.holdings.slice(this.#firstHoldings[gpu], this.#firstHoldings[gpu + 1]).map((row) => this.#holder(row));
  }

  #holder(row) {
    const { team, job, pod } = this.#data.holders;
    return { team: textAt(team, row), job: textAt(job, row), pod: textAt(pod, row) };
  }

  /** The first GPU at a place, of which only the node is needed. -1 if there is none. */
  find({ cluster, node = "", gpu }) {
    const { nodes } = this.#data;
    const code = node ? nodes.node.values.indexOf(node.toLowerCase()) : -1;
    const fits = (place) => (!cluster || place.cluster === cluster) && (!gpu || place.gpu === gpu);
    return this.columns.node.findIndex((row, other) => nodes.node.codes[row] === code && fits(this.place(other)));
  }

  /** Those whose node, team, job or pod has this in its name. */
  search(text) {
    const all = this.columns.node.map((_, gpu) => gpu);
    if (!text) return all;
    const { nodes, holders, holdings } = this.#data;
    const matches = ({ values, codes }) => {
      const found = values.map((value) => value.toLowerCase().includes(text.toLowerCase()));
      return (row) => found[codes[row]];
    };
    const [ofNode, ofHolders] = [matches(nodes.node), Object.values(holders).map(matches)];
    const isHeld = (gpu) =>
      holdings.slice(this.#firstHoldings[gpu], this.#firstHoldings[gpu + 1]).some((row) => ofHolders.some((has) => has(row)));
    return all.filter((gpu) => ofNode(this.columns.node[gpu]) || isHeld(gpu));
  }

  /** `by` is team, job, or label:NAME. A shared GPU goes with its first holder. */
  grouped(gpus, by) {
    const { holders, holdings, nodeLabels } = this.#data;
    const label = by.startsWith("label:") && by.slice("label:".length);
    let titleOf;
    if (label) {
      const column = this.nodeLabels.includes(label) && nodeLabels[label];
      titleOf = (gpu) => (column && textAt(column, this.columns.node[gpu])) || `(no ${label})`;
    } else {
      const titles = holders.team.codes.map((_, row) => this.#holder(row)).map(({ team, job }) => (by === "job" ? `${job} · ${team}` : team));
      titleOf = (gpu) => (this.columns.holders[gpu] ? titles[holdings[this.#firstHoldings[gpu]]] : "(no pod)");
    }
    const groups = [...Map.groupBy(gpus, titleOf)].map(([title, members]) => ({ title, members }));
    const collator = new Intl.Collator("en", { numeric: true });
    return groups.sort((a, b) => (!label && b.members.length - a.members.length) || collator.compare(a.title, b.title));
  }
}
