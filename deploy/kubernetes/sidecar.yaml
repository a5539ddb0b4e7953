# Three Kafka brokers, each with coldlog as a native sidecar, for Kubernetes 1.29 or later.
#
# Set the store's URL, CLUSTER_ID and the image's name. Give the service account access to the store, and run
# `coldlog init` once. coldlog has no startup or readiness probe, because either would delay its broker.
apiVersion: v1
kind: ConfigMap
metadata:
  name: coldlog
data:
  coldlog.toml: |
    [stores.default]
    url = "s3://logs/prod"

    [cache]
    disk = "10GiB"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kafka
---
apiVersion: v1
kind: Service
metadata:
  name: kafka
spec:
  clusterIP: None
  # A sidecar that is restarting makes its pod unready, but the broker must stay reachable.
  publishNotReadyAddresses: true
  selector: { app: kafka }
  ports:
    - { name: kafka, port: 9092 }
    - { name: controller, port: 9093 }
    - { name: coldlog-http, port: 7071 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kafka
spec:
  serviceName: kafka
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: kafka }
  template:
    metadata:
      labels: { app: kafka }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7071"
    spec:
      serviceAccountName: kafka
      # A Service's environment variables would begin with KAFKA_, and the broker would read them as settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: plugin
          image: coldlog:0.1.0
          command: [cp, /usr/share/coldlog/coldlog-kafka-plugin.jar, /plugin/]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: plugin, mountPath: /plugin }
        - name: coldlog
          image: coldlog:0.1.0
          restartPolicy: Always
          args: [serve, --data-dir=/var/lib/coldlog, --log-dir=/var/lib/kafka/data/logs, --http=0.0.0.0:7071]
          env:
            - { name: COLDLOG_CONFIG, value: /etc/coldlog/coldlog.toml }
            - { name: COLDLOG_LOG_FORMAT, value: json }
            - name: COLDLOG_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
          ports:
            - { name: coldlog-http, containerPort: 7071 }
          livenessProbe:
            httpGet: { path: /healthz, port: 7071 }
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 1Gi }
          securityContext: *confined
          volumeMounts:
            - { name: config, mountPath: /etc/coldlog, readOnly: true }
            - { name: coldlog, mountPath: /var/lib/coldlog }
            - { name: data, mountPath: /var/lib/kafka/data, readOnly: true }
      containers:
        - name: kafka
          image: apache/kafka:4.1.0
          env:
            - { name: CLUSTER_ID, value: 7PzX0dHqQ1m2c9mJb8Yt3A }
            - name: POD
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: NAMESPACE
              valueFrom: { fieldRef: { fieldPath: metadata.namespace } }
            - name: KAFKA_NODE_ID
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
            - { name: KAFKA_PROCESS_ROLES, value: "broker,controller" }
            - { name: KAFKA_LISTENERS, value: "PLAINTEXT://:9092,CONTROLLER://:9093" }
            - { name: KAFKA_ADVERTISED_LISTENERS, value: "PLAINTEXT://$(POD).kafka.$(NAMESPACE).svc:9092" }
            - { name: KAFKA_CONTROLLER_LISTENER_NAMES, value: CONTROLLER }
            - name: KAFKA_CONTROLLER_QUORUM_VOTERS
              value: 0@kafka-0.kafka:9093,1@kafka-1.kafka:9093,2@kafka-2.kafka:9093
            - { name: KAFKA_LOG_DIRS, value: /var/lib/kafka/data/logs }
            - { name: KAFKA_REMOTE_LOG_STORAGE_SYSTEM_ENABLE, value: "true" }
            - { name: KAFKA_REMOTE_LOG_STORAGE_MANAGER_CLASS_NAME, value: io.coldlog.kafka.ColdlogStorageManager }
            - { name: KAFKA_REMOTE_LOG_STORAGE_MANAGER_CLASS_PATH, value: &jar /plugin/coldlog-kafka-plugin.jar }
            - { name: KAFKA_RSM_CONFIG_ADDRESS, value: &socket "unix:/var/lib/coldlog/coldlog.sock" }
            - { name: KAFKA_REMOTE_LOG_METADATA_MANAGER_CLASS_NAME, value: io.coldlog.kafka.ColdlogMetadataManager }
            - { name: KAFKA_REMOTE_LOG_METADATA_MANAGER_CLASS_PATH, value: *jar }
            - { name: KAFKA_RLMM_CONFIG_ADDRESS, value: *socket }
          ports:
            - { name: kafka, containerPort: 9092 }
            - { name: controller, containerPort: 9093 }
          readinessProbe:
            tcpSocket: { port: kafka }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/kafka/data }
            - { name: plugin, mountPath: /plugin, readOnly: true }
            # The path must be the same as in the sidecar, so that the plugin can read the cache's files.
            - { name: coldlog, mountPath: /var/lib/coldlog, readOnly: true }
      volumes:
        - { name: config, configMap: { name: coldlog } }
        - { name: plugin, emptyDir: {} }
        - { name: coldlog, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 100Gi } }
