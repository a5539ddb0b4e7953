# An Iceberg mirror that writes to a REST catalog. It keeps no local state, and two instances can safely overlap, so
# ordinary rolling updates work.
#
# Set the URLs, the tables and the image's name. Let the service account read the store, and write and delete under
# control/mirrors/. Create the secret from a file that holds ID:SECRET:
#
#   kubectl create secret generic coldlog-mirror --from-file=catalog.login
#
# To scale, run N copies of this Deployment, each with its own --name and --share K/N.
apiVersion: v1
kind: ConfigMap
metadata:
  name: coldlog-mirror
data:
  coldlog.toml: |
    [stores.default]
    url = "s3://logs/prod"

    [catalog]
    url = "https://catalog.example/api/catalog"
    warehouse = "lake"
    credentials_file = "/var/run/secrets/coldlog/catalog.login"

    [brokers]
    bootstrap = ["kafka:9092"]

    [[tables]]
    topics = ["orders", "clicks.*"]
    format = "json"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: coldlog-mirror
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldlog-mirror
spec:
  selector:
    matchLabels: { app: coldlog-mirror }
  template:
    metadata:
      labels: { app: coldlog-mirror }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
    spec:
      serviceAccountName: coldlog-mirror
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
          args: [mirror, --name=lake, --data-dir=/var/lib/coldlog, --http=0.0.0.0:7071]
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
            requests: { cpu: "1", memory: 512Mi, ephemeral-storage: 3Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/coldlog, readOnly: true }
            - { name: secret, mountPath: /var/run/secrets/coldlog, readOnly: true }
            - { name: scratch, mountPath: /var/lib/coldlog }
      volumes:
        - { name: config, configMap: { name: coldlog-mirror } }
        - { name: secret, secret: { secretName: coldlog-mirror } }
        - { name: scratch, emptyDir: {} }
