# Lets the monitor find each query node.
apiVersion: v1
kind: Service
metadata:
  name: promlake-query
  labels:
    app.kubernetes.io/name: promlake
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: promlake
    app.kubernetes.io/component: query
  ports:
    - name: http
      port: 9201
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: promlake-monitor
  labels:
    app.kubernetes.io/name: promlake-monitor
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: promlake-monitor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: promlake-monitor
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: agent
          image: prom/prometheus:v3.5.0
          args:
            - --agent
            - --config.file=/etc/prometheus/monitor.yaml
            - --storage.agent.path=/prometheus
            - --web.listen-address=127.0.0.1:9090
          resources:
            requests:
              cpu: 50m
              memory: 256Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /prometheus
            - name: settings
              mountPath: /etc/prometheus
              readOnly: true
            - name: auth
              mountPath: /etc/promlake-auth
              readOnly: true
      volumes:
        - name: data
          emptyDir: {}
        - name: settings
          configMap:
            name: promlake-monitor
        - name: auth
          secret:
            secretName: promlake-auth
            items:
              - {key: agents.token, path: agents.token}
              - {key: grafana.token, path: grafana.token}
