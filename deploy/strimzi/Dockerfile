# Strimzi's Kafka image with coldlog's plugin folder. After `make dist`, build it from the repository's root:
#
#   docker build --file deploy/strimzi/Dockerfile --tag registry.example.com/kafka-coldlog:4.3.1 target/dist

# The tag must match the versions of your Strimzi operator and of your Kafka.
FROM quay.io/strimzi/kafka:1.2.0-kafka-4.3.1
COPY plugin/ /opt/coldlog/
