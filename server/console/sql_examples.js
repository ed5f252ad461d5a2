export const EXAMPLES = {
  "GPU-hours by team": `\
SELECT team, round(sum(held_seconds) / 3600, 1) AS held_hours,
       round(sum(used_seconds) / 3600, 1) AS used_hours, round(sum(idle_seconds) / 3600, 1) AS idle_hours
FROM gpu_usage(now() - INTERVAL 1 DAY, now())
WHERE team IS NOT NULL
GROUP BY ALL ORDER BY idle_hours DESC`,

  "Energy by job": `\
SELECT team, job, round(sum(kwh), 1) AS total_kwh
FROM gpu_usage(now() - INTERVAL 1 DAY, now())
WHERE job IS NOT NULL
GROUP BY ALL ORDER BY total_kwh DESC`,

  "The hottest GPUs of the last hour": `\
SELECT coalesce(labels['node'], labels['hostname'], labels['Hostname']) AS node, labels['gpu'] AS gpu,
       max(value) AS max_celsius, round(avg(value), 1) AS mean_celsius
FROM samples_between(now() - INTERVAL 1 HOUR, now())
WHERE metric = 'DCGM_FI_DEV_GPU_TEMP'
GROUP BY ALL ORDER BY max_celsius DESC LIMIT 10`,

  "API requests by code, from PromQL": `\
SELECT ts, code, round(value, 1) AS per_second
FROM promql('sum by (code) (rate(apiserver_request_total[10m]))', now() - INTERVAL 1 HOUR, now(), '10m')
ORDER BY ALL`,

  "Every metric, with its series and its help": `\
SELECT metric, count(DISTINCT fingerprint) AS series, any_value(type) AS type, any_value(help) AS help
FROM series LEFT JOIN metadata USING (metric)
WHERE date >= current_date - 1
GROUP BY metric ORDER BY series DESC`,
};
