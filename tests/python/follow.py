"""Prints the offset and value of each record of partition 0 as librdkafka reads it.

follow.py BOOTSTRAP TOPIC COUNT
"""

import sys

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition


def follow(bootstrap, topic, count):
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": "follow"})
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    remaining = int(count)
    while remaining > 0:
        message = consumer.poll(1)
        if message is None:
            continue
        if message.error():
            sys.exit(str(message.error()))
        print(message.offset(), message.value().hex(), flush=True)
        remaining -= 1
    consumer.close()


if __name__ == "__main__":
    follow(*sys.argv[1:])
