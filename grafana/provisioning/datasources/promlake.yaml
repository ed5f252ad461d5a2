apiVersion: 1

datasources:
  - name: promlake
    uid: promlake
    type: prometheus
    access: proxy
    # Grafana reads this from its environment, for example http://promlake:9201.
    url: $PROMLAKE_URL
    jsonData:
      # With a known version, Grafana fills its menus from the label endpoints instead of listing series.
      prometheusType: Prometheus
      prometheusVersion: 2.50.1
      seriesEndpoint: false
      # Long selectors stay out of URLs.
      httpMethod: POST
      # Your scrape interval: the smallest step, and the basis of $__rate_interval.
      timeInterval: 15s
      # Under Grafana's own 30 s, so that a slow query ends with promlake's explanation.
      queryTimeout: 28s
      # No limit: Grafana would cut menus short and not say so.
      seriesLimit: 0
      # The browser keeps menus for 10 minutes.
      cacheLevel: Medium
      # Grafana's cache takes a failed load for a fetched range. promlake's result cache does its job.
      incrementalQuerying: false
