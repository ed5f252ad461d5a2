# Writers and query nodes on one bucket. A writer's writer_id is its pod's name, so two clusters must not share
# a bucket's prefix. The Service is named as the single server's is, so use a namespace of its own.
#
# From the root of the checkout:
#   for name in cluster agents grafana; do openssl rand -hex 32 > $name.token; done
#   kubectl create secret generic promlake-auth --from-file=deploy/kubernetes-cluster/auth.yaml \
#       --from-file=cluster.token --from-file=agents.token --from-file=grafana.token
#   kubectl create secret generic promlake-bucket \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -k deploy/kubernetes-cluster
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../kubernetes
  - writer-service.yaml
  - query-deployment.yaml
  - monitor-deployment.yaml

patches:
  - path: writer-patch.yaml
    target: {kind: StatefulSet, name: promlake}
    options: {allowNameChange: true}
  # The Service that Grafana uses now leads to the query nodes.
  - patch: |-
      apiVersion: v1
      kind: Service
      metadata:
        name: promlake
      spec:
        selector:
          app.kubernetes.io/component: query

images:
  - name: promlake
    newName: registry.example.com/promlake  # Built with --build-arg EXTRAS=object-store.
    newTag: 0.1.0-object-store

configMapGenerator:
  - name: promlake
    behavior: replace
    files: [promlake.yaml=writer.yaml]
  - name: promlake-query
    files: [promlake.yaml=query.yaml]
  - name: promlake-monitor
    files: [monitor.yaml]
  - name: promlake-bucket
    envs: [bucket.env]
