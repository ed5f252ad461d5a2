# For Prometheus in agent mode: it collects promlake's own metrics, which the fleet rules watch.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: promlake
    authorization:
      credentials_file: /etc/promlake-auth/grafana.token
    dns_sd_configs:
      - names: [promlake-writer, promlake-query]
        type: A
        port: 9201

# To two writers, or the metric that says a writer is down would be lost with that writer.
remote_write:
  - url: http://promlake-writer-0.promlake-writer:9201/api/v1/write
    authorization:
      credentials_file: /etc/promlake-auth/agents.token
  - url: http://promlake-writer-1.promlake-writer:9201/api/v1/write
    authorization:
      credentials_file: /etc/promlake-auth/agents.token
