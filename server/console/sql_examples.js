// As in model/fleet/definition.py.
const NODE = "coalesce(labels['node'], labels['hostname'], labels['Hostname'])";
const TEAM = "coalesce(labels['exported_namespace'], labels['namespace'])";
const POD = "coalesce(labels['exported_pod'], labels['pod'])";
const IS_HELD = `(labels['exported_pod'] IS NOT NULL OR labels['pod'] NOT LIKE '%dcgm-exporter%'
       AND coalesce(labels['container'], '') NOT IN ('exporter', 'nvidia-dcgm-exporter'))`;

export const EXAMPLES = {
  "Idle GPU-hours by team, without MIG": `\
WITH placeholders AS (
    SELECT concat_ws('/', labels['cluster'], labels['namespace'], labels['pod']) FROM series
    WHERE metric = 'kube_pod_info' AND date >= current_date - 1 AND labels['priority_class'] LIKE '%placeholder%'
)
SELECT ${TEAM} AS team,
       round(sum(seconds) / 3600, 1) AS held_gpu_hours,
       round(sum(if(value = 0 AND concat_ws('/', labels['cluster'], team, ${POD})
                    NOT IN (FROM placeholders), seconds, 0)) / 3600, 1) AS idle_gpu_hours
FROM counter_steps('DCGM_FI_DEV_GPU_UTIL', now() - INTERVAL 1 DAY, now())
WHERE ${IS_HELD}
  AND seconds <= 300
GROUP BY team ORDER BY idle_gpu_hours DESC`,

  "Energy by team, without MIG": `\
SELECT ${TEAM} AS team, round(sum(increase) / 3.6e9, 1) AS kwh
FROM counter_steps('DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION', now() - INTERVAL 1 DAY, now())
WHERE ${IS_HELD}
  AND labels['GPU_I_ID'] IS NULL -- Each slice repeats its card's energy.
  AND seconds <= 300 -- Over a longer gap, another team may have held the GPU.
GROUP BY team ORDER BY kwh DESC`,

  "The hottest GPUs of the last hour": `\
SELECT ${NODE} AS node, labels['gpu'] AS gpu,
       max(value) AS max_celsius, round(avg(value), 1) AS mean_celsius
FROM samples_between(now() - INTERVAL 1 HOUR, now())
WHERE metric = 'DCGM_FI_DEV_GPU_TEMP'
GROUP BY ALL ORDER BY max_celsius DESC LIMIT 10`,

  "Mean GPU use, every 15 minutes": `\
SELECT bucket(ts, '15 minutes') AS time, round(avg(value), 1) AS percent
FROM samples_between(now() - INTERVAL 6 HOUR, now())
WHERE metric = 'DCGM_FI_DEV_GPU_UTIL' AND value <= 100 -- A failed reading is 4294967295.
GROUP BY time ORDER BY time`,

  "Every metric, with its series and its help": `\
SELECT metric, count(DISTINCT fingerprint) AS series, any_value(type) AS type, any_value(help) AS help
FROM series LEFT JOIN metadata USING (metric)
WHERE date >= current_date - 1
GROUP BY metric ORDER BY series DESC`,
};
