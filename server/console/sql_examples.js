export const EXAMPLES = {
  "Idle GPU-hours by team": `\
WITH placeholders AS (
    SELECT concat_ws('/', labels['cluster'], labels['namespace'], labels['pod']) FROM series
    WHERE metric = 'kube_pod_info' AND date >= current_date - 1 AND labels['priority_class'] LIKE '%placeholder%'
)
SELECT labels['namespace'] AS team,
       round(sum(seconds) / 3600, 1) AS held_gpu_hours,
       round(sum(if(value = 0 AND concat_ws('/', labels['cluster'], team, labels['pod']) NOT IN (FROM placeholders),
                    seconds, 0)) / 3600, 1) AS idle_gpu_hours
FROM counter_steps('DCGM_FI_DEV_GPU_UTIL', now() - INTERVAL 1 DAY, now())
WHERE labels['pod'] IS NOT NULL AND seconds <= 300
GROUP BY team ORDER BY idle_gpu_hours DESC`,

  "Energy by team": `\
SELECT labels['namespace'] AS team, round(sum(increase) / 3.6e9, 1) AS kwh
FROM counter_steps('DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION', now() - INTERVAL 1 DAY, now())
WHERE seconds <= 300 -- Over a longer gap, another team may have held the GPU.
GROUP BY team ORDER BY kwh DESC`,

  "The hottest GPUs of the last hour": `\
SELECT Hostname, gpu, max(value) AS max_celsius, round(avg(value), 1) AS mean_celsius
FROM metric_table('DCGM_FI_DEV_GPU_TEMP', now() - INTERVAL 1 HOUR, now())
GROUP BY ALL ORDER BY max_celsius DESC LIMIT 10`,

  "Mean GPU use, every 15 minutes": `\
SELECT bucket(ts, '15 minutes') AS time, round(avg(value), 1) AS percent
FROM samples_between(now() - INTERVAL 6 HOUR, now())
WHERE metric = 'DCGM_FI_DEV_GPU_UTIL'
GROUP BY time ORDER BY time`,

  "Every metric, with its series and its help": `\
SELECT metric, count(DISTINCT fingerprint) AS series, any_value(type) AS type, any_value(help) AS help
FROM series LEFT JOIN metadata USING (metric)
WHERE date >= current_date - 1
GROUP BY metric ORDER BY series DESC`,
};
