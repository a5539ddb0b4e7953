# Kafka, MinIO and coldlog on one machine, for trying things out:
#
#   docker compose --file deploy/compose.yaml up --build
#   docker compose --file deploy/compose.yaml exec coldlog coldlog status
#
# Kafka then listens on localhost:9092, and the replay endpoint on localhost:9192.
# The status page is at http://localhost:7071.
name: coldlog

x-coldlog: &coldlog
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    COLDLOG_STORE: s3://logs/trial
    COLDLOG_NAME: kafka-1
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: coldlog
    AWS_SECRET_ACCESS_KEY: only-for-trying
    AWS_EC2_METADATA_DISABLED: "true"
  volumes:
    - coldlog:/var/lib/coldlog
    - kafka:/var/lib/kafka/data:ro

services:
  minio:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    entrypoint: [sh, -c, mkdir -p /data/logs && exec minio server /data]
    environment:
      MINIO_ROOT_USER: coldlog
      MINIO_ROOT_PASSWORD: only-for-trying
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes:
      - minio:/data

  # Copies the plugin for the broker, and makes the volumes writable by the user that Kafka and coldlog run as.
  prepare:
    <<: *coldlog
    user: "0"
    entrypoint: [sh, -c, cp /usr/share/coldlog/*.jar /plugin && chown 1000:1000 /kafka /var/lib/coldlog]
    volumes:
      - plugin:/plugin
      - kafka:/kafka
      - coldlog:/var/lib/coldlog

  # In production, run `coldlog init` once in place of --create.
  coldlog:
    <<: *coldlog
    command: [serve, --create, --data-dir=/var/lib/coldlog, --log-dir=/var/lib/kafka/data, --http=0.0.0.0:7071]
    depends_on:
      prepare: { condition: service_completed_successfully }
    ports:
      - 127.0.0.1:7071:7071
    read_only: true
    restart: unless-stopped
    stop_grace_period: 30s

  replay:
    <<: *coldlog
    command: [replay, --insecure, --data-dir=/tmp/replay, --listen=0.0.0.0:9192, --advertise=localhost:9192]
    ports:
      - 127.0.0.1:9192:9192
    restart: unless-stopped
    volumes: []

  # The broker does not wait for coldlog or the store to start.
  kafka:
    image: apache/kafka:4.1.0
    depends_on:
      prepare: { condition: service_completed_successfully }
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://localhost:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_REMOTE_LOG_STORAGE_SYSTEM_ENABLE: "true"
      KAFKA_REMOTE_LOG_STORAGE_MANAGER_CLASS_NAME: io.coldlog.kafka.ColdlogStorageManager
      KAFKA_REMOTE_LOG_STORAGE_MANAGER_CLASS_PATH: /usr/share/coldlog/coldlog-kafka-plugin.jar
      KAFKA_RSM_CONFIG_ADDRESS: unix:/var/lib/coldlog/coldlog.sock
      KAFKA_REMOTE_LOG_METADATA_MANAGER_CLASS_NAME: io.coldlog.kafka.ColdlogMetadataManager
      KAFKA_REMOTE_LOG_METADATA_MANAGER_CLASS_PATH: /usr/share/coldlog/coldlog-kafka-plugin.jar
      KAFKA_RLMM_CONFIG_ADDRESS: unix:/var/lib/coldlog/coldlog.sock
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
      - plugin:/usr/share/coldlog:ro
      - coldlog:/var/lib/coldlog:ro

volumes:
  coldlog:
  kafka:
  minio:
  plugin:
