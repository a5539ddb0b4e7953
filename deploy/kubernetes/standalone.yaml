# Runs coldlog in separate pods, one for each broker, for Kafka operators that do not allow a sidecar container.
# The brokers send their segments over TLS.
# These pods cannot see the brokers' disks, so lag is unknown and `flush` cannot finish.
#
# Set the store's URL and the image's name, give the service account access to the store, and run `coldlog init` once.
# Create the secret, with a certificate for each coldlog-N.coldlog:
#
#   kubectl create secret generic coldlog --from-file=tls.crt --from-file=tls.key --from-file=kafka.token
#
# Build coldlog-kafka-plugin.jar into the brokers' image, set them up as docs/guides/kafka.md says, and give broker N:
#
#   rsm.config.address=coldlog-N.coldlog:7070
#   rsm.config.tls.ca.file=/mnt/coldlog/ca.crt
#   rsm.config.token.file=/mnt/coldlog/kafka.token
#
# Repeat these three settings with the prefix `rlmm.config.`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: coldlog
data:
  coldlog.toml: |
    [stores.default]
    url = "s3://logs/prod"

    [tls]
    certificate = "/var/run/secrets/coldlog/tls.crt"
    private_key = "/var/run/secrets/coldlog/tls.key"

    [clients.kafka]
    role = "broker"
    token_file = "/var/run/secrets/coldlog/kafka.token"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: coldlog
---
apiVersion: v1
kind: Service
metadata:
  name: coldlog
spec:
  clusterIP: None
  selector: { app: coldlog }
  ports:
    - { name: grpc, port: 7070 }
    - { name: http, port: 7071 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coldlog
spec:
  serviceName: coldlog
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: coldlog }
  template:
    metadata:
      labels: { app: coldlog }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
    spec:
      serviceAccountName: coldlog
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: coldlog
          image: coldlog:0.1.0
          args: [serve, --data-dir=/var/lib/coldlog, --listen=0.0.0.0:7070, --http=0.0.0.0:7071]
          env:
            - { name: COLDLOG_CONFIG, value: /etc/coldlog/coldlog.toml }
            - { name: COLDLOG_LOG_FORMAT, value: json }
            - name: COLDLOG_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
          ports:
            - { name: grpc, containerPort: 7070 }
            - { name: http, containerPort: 7071 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            initialDelaySeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/coldlog, readOnly: true }
            - { name: secret, mountPath: /var/run/secrets/coldlog, readOnly: true }
            - { name: state, mountPath: /var/lib/coldlog }
      volumes:
        - { name: config, configMap: { name: coldlog } }
        - { name: secret, secret: { secretName: coldlog } }
        - { name: state, emptyDir: {} }
