MVN := mvn --batch-mode --no-transfer-progress
WITH_SERVERS := scripts/with-servers
END_TO_END := $(WITH_SERVERS) $(MVN) verify --projects tests/kafka/broker,tests/kafka
# Add -Dtest=CLASS to run a test class that `make test` leaves out.
ON_REQUEST := $(WITH_SERVERS) $(MVN) verify -Dsurefire.failIfNoSpecifiedTests=false -DfailIfNoTests=false
ON_JAVA_11 := COLDLOG_BROKER_JAVA=$$(bash -c 'source scripts/programs.sh && conda_program java openjdk=11')
KAFKA_OLDEST := $(shell sed -n 's:.*<kafka.oldest>\(.*\)</kafka.oldest>.*:\1:p' pom.xml)

.PHONY: build dist demo docs prerequisites lint test test-full test-roots test-spark soak chaos fuzz bench bench-sidecar bench-scaling clean
.NOTPARALLEL:

# Builds target/release/coldlog and kafka-plugin/target/coldlog-kafka-plugin.jar
build:
	cargo build --locked --release --package coldlog
	$(MVN) --quiet --projects kafka-plugin package -Dmaven.test.skip=true

# Builds a plugin folder, a tarball and a .deb in target/dist.
dist: build
	scripts/build-static
	scripts/dist

# The demo uses a directory store, so it builds neither the other stores nor the mirror.
demo:
	cargo build --locked --profile demo --package coldlog --no-default-features
	scripts/demo

# Regenerates docs/reference/commands.md from the help text.
docs:
	COLDLOG_UPDATE_DOCS=1 cargo test --locked --bins cli::reference

prerequisites:
	scripts/check-prerequisites

# Java's lint and format check are part of `mvn verify`.
lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --package coldlog --no-default-features -- -D warnings
	scripts/check-imports
	scripts/lint-shell
	scripts/lint-python
	scripts/check-deploy
	$(MVN) --quiet --file tests/hdfs/pom.xml spotless:check
	$(MVN) --quiet --file tests/iceberg/pom.xml spotless:check
	$(MVN) --quiet --file tests/kafka/debezium/pom.xml spotless:check
	$(MVN) --quiet --file tests/registry/pom.xml spotless:check
	$(MVN) --quiet --file tests/spark/pom.xml spotless:check

test: prerequisites lint
	$(WITH_SERVERS) cargo test --locked -- --include-ignored --skip ::slow_ --skip real_segments::
	cargo test --locked --test it -- real_segments:: $(if $(wildcard ../shared/segments),--include-ignored)
	$(WITH_SERVERS) $(MVN) verify -DexcludedGroups=long

# Also runs the slow and long tests, the other combinations of Kafka version and store, and an upgrade from the last release.
# The oldest Kafka runs on the oldest Java.
test-full: test test-roots
	scripts/with-released $(WITH_SERVERS) cargo test --locked -- --include-ignored ::slow_
	$(END_TO_END) -Dgroups=long
	$(END_TO_END) -Dcoldlog.store=directory
	$(ON_JAVA_11) $(END_TO_END) -Dkafka.version=$(KAFKA_OLDEST)
	$(ON_JAVA_11) $(END_TO_END) -Dkafka.version=$(KAFKA_OLDEST) -Dcoldlog.store=directory
	COLDLOG_TEST_SERVERS=minio scripts/with-released $(ON_REQUEST) -Dtest=RollingUpgrade
	COLDLOG_TEST_SERVERS=minio $(ON_REQUEST) -Dkafka.version=3.8.1 -Dtest=UnsupportedKafka

# Runs the plugin folder's static binary on glibc 2.28 and on musl.
test-roots:
	COLDLOG_TEST_SERVERS=minio $(WITH_SERVERS) scripts/test-roots

# Fetches Spark, which is too large for CI.
test-spark:
	cargo build --locked
	tests/spark/query
	COLDLOG_TEST_SERVERS='minio iceberg pyiceberg postgres' $(ON_REQUEST) -Dtest='*InSpark'

soak:
	COLDLOG_SEEDS=0..100000 cargo test --locked --release --package coldlog-core simulation::seeds

chaos:
	cargo build --locked
	COLDLOG_TEST_SERVERS=minio $(ON_REQUEST) -Dtest=Chaos

fuzz:
	scripts/fuzz

# BENCH holds arguments for scripts/bench.
bench:
	scripts/bench $(BENCH)

bench-sidecar: prerequisites
	cargo bench --locked --bench throughput --no-run
	$(WITH_SERVERS) cargo bench --locked --bench throughput

# BENCH names the parts to run. The files are kept in memory, because syncing them would take most of the time.
bench-scaling: prerequisites
	cargo bench --locked --bench scaling --no-run
	COLDLOG_TEST_SERVERS=minio $(WITH_SERVERS) env TMPDIR=/dev/shm cargo bench --locked --bench scaling -- $(BENCH)

clean:
	cargo clean
	$(MVN) --quiet clean
	$(MVN) --quiet --file tests/hdfs/pom.xml clean
	$(MVN) --quiet --file tests/iceberg/pom.xml clean
	$(MVN) --quiet --file tests/kafka/debezium/pom.xml clean
	$(MVN) --quiet --file tests/registry/pom.xml clean
	$(MVN) --quiet --file tests/spark/pom.xml clean
