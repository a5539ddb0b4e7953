"""Reads and changes Iceberg tables with PyIceberg.

Each line of input is a request in JSON, and each line of output is its response. One
process serves many requests, because it takes seconds to start.
"""

import base64
import json
import sys
from datetime import UTC, datetime
from functools import cache

from pyiceberg.catalog import load_catalog
from pyiceberg.exceptions import NoSuchTableError
from pyiceberg.io.pyarrow import _dataframe_to_data_files
from pyiceberg.manifest import DataFileContent
from queries import query, to_postgres_json


@cache
def catalog(**properties):
    return load_catalog("coldlog", **properties)


def to_spark_json(value):
    """Converts a value as Spark's toJSON does, so one assertion fits both engines."""
    match value:
        case dict():
            return {
                key: to_spark_json(item)
                for key, item in value.items()
                if item is not None
            }
        case list():
            return [to_spark_json(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case datetime():
            return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return value


def rows(table, where, columns):
    return to_spark_json(table.scan(where, tuple(columns)).to_arrow().to_pylist())


def count(table):
    return table.scan().count()


def files(table, where):
    """Returns the data files that a scan cannot rule out."""
    return [task.file.file_path for task in table.scan(where).plan_files()]


def operations(table):
    return [snapshot.summary.operation.value for snapshot in table.snapshots()]


def types(table):
    return {field.name: str(field.field_type) for field in table.schema().fields}


def deletes(table):
    """Returns the kind of each delete file in the current snapshot."""
    return delete_kinds(table, table.current_snapshot().manifests(table.io))


def deletes_ever(table):
    """Returns the kind of each delete file in any retained snapshot."""
    manifests = {
        each.manifest_path: each
        for snapshot in table.snapshots()
        for each in snapshot.manifests(table.io)
    }
    return delete_kinds(table, manifests.values())


def delete_kinds(table, manifests):
    return [
        entry.data_file.content.name
        for manifest in manifests
        for entry in manifest.fetch_manifest_entry(table.io)
        if entry.data_file.content != DataFileContent.DATA
    ]


def compact(table):
    """Rewrites all data files, and returns how many manifests hold only deletions.

    Table.overwrite() would make two snapshots, and the second drops those manifests.
    """
    scan = table.scan()
    with table.transaction() as change, change.update_snapshot().overwrite() as rewrite:
        for task in scan.plan_files():
            rewrite.delete_data_file(task.file)
        for file in _dataframe_to_data_files(table.metadata, scan.to_arrow(), table.io):
            rewrite.append_data_file(file)
    return sum(
        not (manifest.added_files_count or manifest.existing_files_count)
        for manifest in table.current_snapshot().manifests(table.io)
    )


def expire(table):
    """Expires every snapshot except the current one."""
    now = datetime.now(UTC)
    table.maintenance.expire_snapshots().older_than(now).commit()


def exact_rows(table):
    return to_postgres_json(table.scan().to_arrow().to_pylist())


ACTIONS = (
    rows,
    exact_rows,
    count,
    files,
    operations,
    types,
    deletes,
    deletes_ever,
    compact,
    expire,
)


def handle_request(action, properties, table, arguments):
    if action == "query":
        return query(catalog(**properties), table, *arguments)
    try:
        loaded = catalog(**properties).load_table(table)
    except NoSuchTableError:
        if action == "count":
            return 0
        raise
    return {each.__name__: each for each in ACTIONS}[action](loaded, *arguments)


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        print(json.dumps(handle_request(**json.loads(line))), flush=True)
