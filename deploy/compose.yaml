# promlake, an agent that scrapes for it, and Grafana:  docker compose -f deploy/compose.yaml up --build
# Nothing here has authentication, so ports are published on loopback only. Both servers also refuse
# names other than their own, which keeps out a web page whose name has been pointed at loopback.
name: promlake

services:
  promlake:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --fleet-rules]
    environment:
      PROMLAKE_ALLOWED_HOSTS: promlake
    ports: ["127.0.0.1:9201:9201"]
    volumes: [promlake:/data]
    mem_limit: 4g  # promlake sizes itself from this.
    restart: unless-stopped
    stop_grace_period: 1m
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9201/-/ready")
      interval: 10s
      start_period: 1m

  agent:
    image: prom/prometheus:v3.5.0
    command: [--agent, --config.file=/etc/prometheus/agent.yaml, --storage.agent.path=/prometheus]
    volumes:
      - ./agent.yaml:/etc/prometheus/agent.yaml:ro
      - agent:/prometheus
    restart: unless-stopped

  node-exporter:
    image: prom/node-exporter:v1.9.1
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      PROMLAKE_URL: http://promlake:9201
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_SERVER_DOMAIN: 127.0.0.1
      GF_SERVER_ENFORCE_DOMAIN: "true"
      GF_DATAPROXY_SEND_USER_HEADER: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  promlake:
  agent:
  grafana:
