apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: promlake
  labels:
    app.kubernetes.io/name: promlake
spec:
  serviceName: promlake
  # More replicas behind this one Service would each get a part of the samples.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: promlake
  template:
    metadata:
      labels:
        app.kubernetes.io/name: promlake
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every start would first visit every file of the history.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: promlake
          image: promlake
          args: [serve, --config, /etc/promlake/promlake.yaml]
          ports:
            - name: http
              containerPort: 9201
          livenessProbe:
            httpGet:
              path: /-/healthy
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /-/ready
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 10
          # promlake sizes itself from the memory limit: see docs/deploy.md.
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              memory: 8Gi
          # The root filesystem stays writable: numba reads a cache only from a folder that it can write to.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: settings
              mountPath: /etc/promlake
              readOnly: true
            - name: auth
              mountPath: /etc/promlake-auth
              readOnly: true
      volumes:
        - name: settings
          configMap:
            name: promlake
        - name: auth
          secret:
            secretName: promlake-auth
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 200Gi
