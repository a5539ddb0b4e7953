"""Serializes records with Confluent's serializers, which register their schemas.

    serialize.py REGISTRY_URL TOPIC REQUEST

REQUEST is a JSON list. Each item has `records`, and either an Avro schema as `avro`, or
the text of each .proto file as `files` and a `message` in them. `id_in_header` can be
"number" or "guid". Each record is printed as its value and its headers, in hex.
"""

import importlib
import json
import pkgutil
import sys
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import google.type
from confluent_kafka.schema_registry import (
    SchemaRegistryClient,
    header_schema_id_serializer,
    prefix_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_tools import protoc


def number_in_header(payload, context, schema_id):
    """Puts the numeric schema id in a header, for a registry that has no GUIDs."""
    context.headers.append(("__value_schema_id", schema_id.id_to_bytes()))
    return payload


ID_SERIALIZERS = {
    None: prefix_schema_id_serializer,
    "number": number_in_header,
    "guid": header_schema_id_serializer,
}


def library_files():
    """Returns Google's and Confluent's bundled .proto files, and their imports."""
    names = [each.name for each in pkgutil.iter_modules(google.type.__path__)]
    modules = [importlib.import_module(f"google.type.{name}") for name in names]
    pending = [module.DESCRIPTOR for module in [*modules, meta_pb2, decimal_pb2]]
    found = {}
    while pending:
        file = pending.pop()
        found[file.name] = file
        pending.extend(file.dependencies)
    files = FileDescriptorSet()
    for file in found.values():
        file.CopyToProto(files.file.add())
    return files


def compile_message(files, name):
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for file, text in files.items():
            (directory / file).write_text(text)
        (directory / "in").write_bytes(library_files().SerializeToString())
        arguments = [
            f"--proto_path={directory}",
            f"--proto_path={Path(protoc.__file__).parent / '_proto'}",
            f"--descriptor_set_in={directory / 'in'}",
            f"--descriptor_set_out={directory / 'out'}",
            "--include_imports",
        ]
        if protoc.main(["protoc", *arguments, *files]) != 0:
            sys.exit("protoc refuses the schema")
        compiled = FileDescriptorSet.FromString((directory / "out").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in compiled.file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def serialize(registry, topic, item):
    settings = {"schema.id.serializer": ID_SERIALIZERS[item.get("id_in_header")]}
    if "avro" in item:
        serializer = AvroSerializer(registry, json.dumps(item["avro"]), conf=settings)
        records = json.loads(json.dumps(item["records"]), parse_float=Decimal)
    else:
        message = compile_message(item["files"], item["message"])
        serializer = ProtobufSerializer(message, registry, settings)
        records = [json_format.ParseDict(each, message()) for each in item["records"]]
    for record in records:
        context = SerializationContext(topic, MessageField.VALUE, [])
        value = serializer(record, context)
        headers = {name: header.hex() for name, header in context.headers}
        print(json.dumps({"value": value.hex(), "headers": headers}))


if __name__ == "__main__":
    url, topic, request = sys.argv[1:]
    for each in json.loads(request):
        serialize(SchemaRegistryClient({"url": url}), topic, each)
