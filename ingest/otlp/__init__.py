"""OTLP metrics. A process of its own translates them into remote write, which stores them."""
