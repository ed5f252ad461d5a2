# MinIO, an HA pair of writers, a query node, an agent and Grafana:
#   docker compose -f deploy/compose-cluster.yaml up --build
# promlake has no authentication here and MinIO's password is public, so only the query node and Grafana are
# published, on loopback.
name: promlake-cluster

x-promlake: &promlake
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      EXTRAS: object-store
  environment:
    PROMLAKE_ALLOWED_HOSTS: writer-a,writer-b,query
    PROMLAKE_OBJECT_STORE: s3://promlake
    PROMLAKE_OBJECT_STORE_OPTIONS: endpoint=http://minio:9000
    AWS_ACCESS_KEY_ID: &user promlake
    AWS_SECRET_ACCESS_KEY: &password only-an-example
  depends_on:
    minio:
      condition: service_healthy
  mem_limit: 2g  # promlake sizes itself from this.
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

services:
  minio:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    # A folder that is there at the start becomes a bucket.
    entrypoint: [sh, -c, mkdir -p /data/promlake && exec minio server /data --address :9000]
    environment:
      MINIO_ROOT_USER: *user
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [minio:/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s

  writer-a:
    <<: *promlake
    command: [serve, --writer-id=a, --writer-group=pair, --advertise-url=http://writer-a:9201]
    volumes: [writer-a:/data]

  writer-b:
    <<: *promlake
    command: [serve, --writer-id=b, --writer-group=pair, --advertise-url=http://writer-b:9201]
    volumes: [writer-b:/data]

  query:
    <<: *promlake
    command: [serve, --role=query, --fleet-rules]
    ports: ["127.0.0.1:9201:9201"]

  agent:
    extends: {file: compose.yaml, service: agent}
    volumes:
      - ./agent-cluster.yaml:/etc/prometheus/agent.yaml:ro

  node-exporter:
    extends: {file: compose.yaml, service: node-exporter}

  grafana:
    extends: {file: compose.yaml, service: grafana}
    environment:
      PROMLAKE_URL: http://query:9201

volumes:
  minio:
  writer-a:
  writer-b:
  agent:
  grafana:
