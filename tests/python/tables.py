"""Reads and changes Iceberg tables with PyIceberg.

Each line of input is a request in JSON, and each line of output is its answer. One
process serves many, since it takes seconds to start.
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
from queries import exact, query


@cache
def catalog(**properties):
    return load_catalog("coldlog", **properties)


def plain(value):
    """As Spark's toJSON has it, so that one check serves both."""
    match value:
        case dict():
            return {key: plain(item) for key, item in value.items() if item is not None}
        case list():
            return [plain(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
        case datetime():
            return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return value


def rows(table, where, columns):
    return plain(table.scan(where, tuple(columns)).to_arrow().to_pylist())


def count(table):
    return table.scan().count()


def files(table, where):
    """The data files that a scan cannot rule out."""
    return [task.file.file_path for task in table.scan(where).plan_files()]


def operations(table):
    return [snapshot.summary.operation.value for snapshot in table.snapshots()]


def types(table):
    return {field.name: str(field.field_type) for field in table.schema().fields}


def deletes(table):
    """The kind of each delete file."""
    return delete_kinds(table, table.current_snapshot().manifests(table.io))


def deletes_ever(table):
    """The same, of every snapshot that is kept."""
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
    """Gives the number of manifests that then hold only deletions.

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
    """All snapshots but the current one."""
    now = datetime.now(UTC)
    table.maintenance.expire_snapshots().older_than(now).commit()


def exact_rows(table):
    return exact(table.scan().to_arrow().to_pylist())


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


def answer(action, properties, table, arguments):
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
        print(json.dumps(answer(**json.loads(line))), flush=True)
