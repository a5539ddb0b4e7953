# A Strimzi cluster whose brokers run coldlog's sidecar themselves. docs/guides/strimzi.md explains it.
apiVersion: kafka.strimzi.io/v1
kind: Kafka
metadata:
  name: logs
spec:
  kafka:
    version: 4.3.1
    image: registry.example.com/kafka-coldlog:4.3.1
    listeners:
      - { name: tls, port: 9093, type: internal, tls: true }
    config:
      default.replication.factor: 3
      min.insync.replicas: 2
      socket.send.buffer.bytes: -1
    tieredStorage:
      type: custom
      remoteStorageManager:
        className: io.coldlog.kafka.ColdlogStorageManager
        classPath: /opt/coldlog/*
        config:
          store: s3://logs/prod
          http: 0.0.0.0:7071
    template:
      kafkaContainer:
        env:
          - { name: AWS_REGION, value: us-east-1 }
          - name: AWS_ACCESS_KEY_ID
            valueFrom: { secretKeyRef: { name: coldlog, key: AWS_ACCESS_KEY_ID } }
          - name: AWS_SECRET_ACCESS_KEY
            valueFrom: { secretKeyRef: { name: coldlog, key: AWS_SECRET_ACCESS_KEY } }
  entityOperator:
    topicOperator: {}
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaNodePool
metadata:
  name: nodes
  labels: { strimzi.io/cluster: logs }
spec:
  replicas: 3
  roles: [controller, broker]
  # The limit covers the broker's heap, its other memory, and 512 MiB for the sidecar.
  resources:
    requests: { memory: 6Gi }
    limits: { memory: 6Gi }
  jvmOptions: { -Xms: 2g, -Xmx: 2g }
  # The sidecar keeps a cache of up to 10 GiB on this volume.
  storage:
    type: jbod
    volumes:
      - { id: 0, type: persistent-claim, size: 100Gi, kraftMetadata: shared }
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaTopic
metadata:
  name: orders
  labels: { strimzi.io/cluster: logs }
spec:
  partitions: 6
  config:
    remote.storage.enable: true
    local.retention.ms: 3600000
    # Kafka deletes tiered segments too once they are this old. The default is 7 days.
    retention.ms: -1
