"""Prints the offset and timestamp of each record that librdkafka reads from partition 0.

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
        print(message.offset(), message.timestamp()[1], flush=True)
        remaining -= 1
    consumer.close()


if __name__ == "__main__":
    follow(*sys.argv[1:])
