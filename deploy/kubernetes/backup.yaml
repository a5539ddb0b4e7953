# A continuous backup of a Kafka cluster. It keeps no local state, and two instances can safely overlap, so ordinary
# rolling updates work.
#
# Set the store's URL, the brokers and the image's name, and add the sidecars' keys and policies. Give the service account
# the same access to the store as the sidecars have.
#
# To scale, run several copies of this Deployment, each with its own --name.
apiVersion: v1
kind: ConfigMap
metadata:
  name: coldlog-backup
data:
  coldlog.toml: |
    [stores.default]
    url = "s3://logs/prod"

    [brokers]
    bootstrap = ["kafka:9092"]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: coldlog-backup
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldlog-backup
spec:
  selector:
    matchLabels: { app: coldlog-backup }
  template:
    metadata:
      labels: { app: coldlog-backup }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
    spec:
      serviceAccountName: coldlog-backup
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coldlog
          image: coldlog:0.1.0
          args: [backup, --name=backup, --data-dir=/var/lib/coldlog, --http=0.0.0.0:7071]
          env:
            - { name: COLDLOG_CONFIG, value: /etc/coldlog/coldlog.toml }
            - { name: COLDLOG_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 7071 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 512Mi, ephemeral-storage: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/coldlog, readOnly: true }
            - { name: scratch, mountPath: /var/lib/coldlog }
      volumes:
        - { name: config, configMap: { name: coldlog-backup } }
        - { name: scratch, emptyDir: {} }
