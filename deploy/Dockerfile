# Build it from the repository's root: docker build --file deploy/Dockerfile --tag coldlog:0.1.0 .

FROM rust:1.95-bookworm AS sidecar
WORKDIR /source
COPY . .
RUN cargo build --locked --release && strip target/release/coldlog

FROM maven:3.9-eclipse-temurin-17 AS plugin
WORKDIR /source
COPY . .
RUN mvn --batch-mode --quiet --projects kafka-plugin package -Dmaven.test.skip=true

FROM debian:bookworm-slim
# HDFS with Kerberos loads the GSSAPI library at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgssapi-krb5-2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --home-dir /var/lib/coldlog --no-create-home coldlog \
    && install --directory --owner coldlog --group coldlog --mode 0750 /var/lib/coldlog
COPY --from=sidecar /source/target/release/coldlog /usr/bin/
COPY --from=plugin /source/kafka-plugin/target/coldlog-kafka-plugin.jar /usr/share/coldlog/
# Apache Kafka's image runs as the same user, so the broker and the sidecar can read each other's files.
USER 1000:1000
WORKDIR /var/lib/coldlog
ENTRYPOINT ["coldlog"]
CMD ["--help"]
