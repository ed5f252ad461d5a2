apiVersion: v2
name: promlake
description: Prometheus-compatible metrics storage on plain Parquet, for large GPU clusters
type: application
version: 0.1.0
appVersion: 0.1.0
