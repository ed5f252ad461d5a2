# The clients of every pod. The token files go into the same Secret: see kustomization.yaml.
clients:
  - name: query-nodes
    token_file: cluster.token
    scopes: [cluster]
  - name: agents
    token_file: agents.token
    scopes: [write]
  - name: grafana
    token_file: grafana.token
    scopes: [read]
