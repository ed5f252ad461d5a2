// As in model/fleet/definition.py.
const NODE = "node, hostname, Hostname";
const AS_SENT = `exported_pod="", pod!~"|.*dcgm-exporter.*", container!~"exporter|nvidia-dcgm-exporter"`;

export const EXAMPLES = {
  "GPU use by team, without MIG": `\
avg by (exported_namespace) (DCGM_FI_DEV_GPU_UTIL{exported_pod!=""} <= 100)
or avg by (namespace) (DCGM_FI_DEV_GPU_UTIL{${AS_SENT}} <= 100)`,

  "Power drawn by each node, in watts": `\
sum by (${NODE}) (max by (${NODE}, gpu) (DCGM_FI_DEV_POWER_USAGE))`,

  "The five hottest GPUs": `\
max by (${NODE}, gpu) (DCGM_FI_DEV_GPU_TEMP)
and topk(5, max by (${NODE}, gpu) (DCGM_FI_DEV_GPU_TEMP @ end()))`,

  "Targets that are up, by job": `\
sum by (job) (up)`,
};
