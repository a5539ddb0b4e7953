"""Prints a topic as kafka-python reads it, from the start or from a group's offsets.

consume.py BOOTSTRAP TOPIC ISOLATION_LEVEL [GROUP]
"""

import sys

from kafka import KafkaConsumer, TopicPartition


def hex_or_null(field):
    return "null" if field is None else field.hex()


def format_record(record):
    headers = ",".join(f"{name}={hex_or_null(value)}" for name, value in record.headers)
    position = f"{record.partition} {record.offset} {record.timestamp}"
    return f"{position} {hex_or_null(record.key)} {hex_or_null(record.value)} {headers}"


def consume(bootstrap, topic, isolation_level, group=None):
    consumer = KafkaConsumer(
        bootstrap_servers=bootstrap,
        isolation_level=isolation_level,
        group_id=group,
        auto_offset_reset="earliest",
        enable_auto_commit=False,
    )
    numbers = consumer.partitions_for_topic(topic)
    partitions = [TopicPartition(topic, number) for number in numbers]
    ends = consumer.end_offsets(partitions)
    if group:
        consumer.subscribe([topic])
    else:
        consumer.assign(partitions)
    while not consumer.assignment() or any(
        consumer.position(partition) < end for partition, end in ends.items()
    ):
        for records in consumer.poll(timeout_ms=200).values():
            for record in records:
                print(format_record(record))
    if group:
        consumer.commit()
    consumer.close()


if __name__ == "__main__":
    consume(*sys.argv[1:])
