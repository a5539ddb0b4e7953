"""Runs SQL in DuckDB, over Iceberg tables as PyIceberg reads them.

DuckDB's Iceberg reader is not used, because it is an extension that needs a download.
"""

import math
import re
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from uuid import UUID

import duckdb
import pyarrow

SETTINGS = {"autoinstall_known_extensions": False, "threads": 1}


def to_postgres_json(value):
    """Converts a value as PostgreSQL's to_json does, without losing any digits."""
    match value:
        case dict():
            return {key: to_postgres_json(item) for key, item in value.items()}
        case list() | tuple():
            return [to_postgres_json(item) for item in value]
        case bytes():
            return "\\x" + value.hex()
        case date() | time():
            return value.isoformat()
        case Decimal():
            return format(value, "f")
        case UUID():
            return str(value)
        case float() if not math.isfinite(value):
            return str(Decimal(value))
    return value


@lru_cache(maxsize=16)
def read_snapshot(catalog, table, snapshot):
    return catalog.load_table(table).scan(snapshot_id=snapshot).to_arrow()


def query(catalog, namespace, sql, snapshots=None):
    """Runs a query over the tables of a namespace, and returns its rows.

    If `snapshots` is given, it maps each table to the snapshot to read. A table that it
    omits is empty.
    """
    words = set(re.findall(r"\w+", sql))
    names = [name for *_, name in catalog.list_tables(namespace) if name in words]
    with duckdb.connect(config=SETTINGS) as engine:
        engine.execute(f"SET TimeZone = 'UTC'; CREATE SCHEMA {namespace}")
        for name in sorted(names):
            table = catalog.load_table((namespace, name))
            # An old snapshot lacks the columns that were added since.
            columns = pyarrow.Table.from_batches([], table.schema().as_arrow())
            if snapshots is None:
                rows = table.scan().to_arrow()
            elif name in snapshots:
                rows = read_snapshot(catalog, (namespace, name), snapshots[name])
            else:
                rows = columns
            engine.register(f"{name}_columns", columns)
            engine.register(f"{name}_rows", rows)
            engine.execute(
                f"CREATE VIEW {namespace}.{name} AS"
                f" FROM {name}_columns UNION ALL BY NAME FROM {name}_rows"
            )
        return to_postgres_json(engine.sql(sql).to_arrow_table().to_pylist())
