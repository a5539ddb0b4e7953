# The read-only Kafka endpoint, on two nodes. Clients use bootstrap.servers=coldlog-replay.NAMESPACE.svc:9192.
#
# Set the store's URL and the image's name. Let the service account read the store, and write and delete under groups/.
# Create the secret, with a certificate for that name and for *.coldlog-replay.NAMESPACE.svc:
#
#   kubectl create secret generic coldlog-replay --from-file=tls.crt --from-file=tls.key --from-file=backfill.token
#
# To resize it, scale to zero, and then change `replicas` and --nodes together. All nodes must have the same list.
apiVersion: v1
kind: ConfigMap
metadata:
  name: coldlog-replay
data:
  coldlog.toml: |
    [stores.default]
    url = "s3://logs/prod"

    [tls]
    certificate = "/var/run/secrets/coldlog/tls.crt"
    private_key = "/var/run/secrets/coldlog/tls.key"

    [clients.backfill]
    role = "replay"
    token_file = "/var/run/secrets/coldlog/backfill.token"
    topics = ["orders", "clicks.*"]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: coldlog-replay
---
apiVersion: v1
kind: Service
metadata:
  name: coldlog-replay
spec:
  clusterIP: None
  selector: { app: coldlog-replay }
  ports:
    - { name: kafka, port: 9192 }
    - { name: http, port: 7071 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coldlog-replay
spec:
  serviceName: coldlog-replay
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: coldlog-replay }
  template:
    metadata:
      labels: { app: coldlog-replay }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
    spec:
      serviceAccountName: coldlog-replay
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
          args:
            - replay
            - --data-dir=/var/lib/coldlog
            - --listen=0.0.0.0:9192
            - --http=0.0.0.0:7071
            - --advertise=$(POD).$(DOMAIN):9192
            - --nodes=coldlog-replay-0.$(DOMAIN):9192,coldlog-replay-1.$(DOMAIN):9192
          env:
            - { name: COLDLOG_CONFIG, value: /etc/coldlog/coldlog.toml }
            - { name: COLDLOG_LOG_FORMAT, value: json }
            - name: POD
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            - { name: DOMAIN, value: coldlog-replay.$(NAMESPACE).svc }
          ports:
            - { name: kafka, containerPort: 9192 }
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
        - { name: config, configMap: { name: coldlog-replay } }
        - { name: secret, secret: { secretName: coldlog-replay } }
        - { name: state, emptyDir: {} }
