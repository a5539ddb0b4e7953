-- Describes the source as one JSON document, for catalog.rs.
--   $1 the publication, $2 the slot, $3 the tables, with _ for each run of other characters than a-z A-Z 0-9 . -
--   $4 to $9 Debezium's include and exclude patterns for schemas, tables and columns
--   $10 the table patterns of message.key.columns
-- Rows go through to_jsonb where they have columns that only later versions of PostgreSQL know.
WITH published AS MATERIALIZED (
  SELECT schemaname, tablename, to_jsonb(entry) AS entry FROM pg_publication_tables entry WHERE pubname = $1::text
), entries AS MATERIALIZED (
  -- The tables and schemas that the publication names. pg_depend has both kinds in every version of PostgreSQL.
  SELECT target.refobjid AS member, target.xmin AS xid FROM pg_publication p
    JOIN pg_depend entry ON (entry.refclassid, entry.refobjid) = ('pg_publication'::regclass, p.oid)
    JOIN pg_depend target ON (target.classid, target.objid, target.refobjsubid) = (entry.classid, entry.objid, 0)
  WHERE p.pubname = $1 AND target.refclassid IN ('pg_class'::regclass, 'pg_namespace'::regclass)
), wanted AS MATERIALIZED (
  SELECT c.oid, c.relname, c.relkind, c.relpersistence, c.relreplident, c.relispartition, c.reltype, c.relnamespace, n.nspname,
    n.nspname || '.' || c.relname AS name,
    CASE WHEN c.relkind = 'r' THEN ARRAY[c.oid] ELSE ARRAY (SELECT relid::oid FROM pg_partition_tree(c.oid) WHERE isleaf) END AS leaves
  FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
  WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^(pg_|information_schema$)'
    AND ($3::text[] IS NULL OR regexp_replace(n.nspname || '.' || c.relname, '[^a-zA-Z0-9.-]+', '_', 'g') = ANY ($3))
)
SELECT json_build_object(
  'now', json_build_object(
    'time_us', (extract(epoch FROM clock_timestamp()) * 1000000)::bigint,
    'lsn', (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END - '0/0')::bigint,
    'xid', txid_snapshot_xmax(txid_current_snapshot())),
  'has_slot', EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $2::text AND database = current_database()),
  'announces_drops', EXISTS (
    SELECT FROM pg_event_trigger t JOIN pg_proc p ON p.oid = t.evtfoid
    WHERE t.evtevent = 'sql_drop' AND t.evtenabled IN ('O', 'A') AND p.prosrc LIKE '%coldlog.drop%'),
  'publication', (SELECT to_jsonb(p) FROM pg_publication p WHERE pubname = $1),
  'tables', ARRAY (
    SELECT json_build_object(
      'oid', w.oid::bigint,
      'schema', w.nspname,
      'name', w.relname,
      'sql_name', format('%I.%I', w.nspname, w.relname),
      'is_partitioned', w.relkind = 'p',
      'is_unlogged', w.relpersistence <> 'p',
      'has_children', w.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = w.oid),
      'root', (SELECT r.relnamespace::regnamespace || '.' || quote_ident(r.relname) FROM pg_class r
        WHERE w.relispartition AND r.oid = pg_partition_root(w.oid)),
      'is_captured', coalesce(w.nspname ~* $4::text, true) AND NOT coalesce(w.nspname ~* $5::text, false)
        AND coalesce(w.name ~* $6::text, true) AND NOT coalesce(w.name ~* $7::text, false),
      'custom_key', (SELECT min(place) - 1 FROM unnest($10::text[]) WITH ORDINALITY k (pattern, place) WHERE w.name ~* pattern),
      'published', (SELECT entry FROM published WHERE (schemaname, tablename) = (w.nspname, w.relname)),
      'membership', (SELECT max(coalesce(r.oid, p.oid)::bigint) FROM pg_publication p
        LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid IN (w.oid, pg_partition_root(w.oid)) WHERE p.pubname = $1),
      'has_column_list', EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE p.pubname = $1 AND r.prrelid = w.oid AND to_jsonb(r) ->> 'prattrs' IS NOT NULL),
      'created_xid', (SELECT xmin::text::bigint FROM pg_depend
        WHERE (classid, objid, deptype) = ('pg_type'::regclass, w.reltype, 'i') LIMIT 1),
      'named_xid', (SELECT xmin::text::bigint FROM pg_type WHERE oid = w.reltype),
      'logs_whole_rows', w.relreplident = 'f' AND NOT EXISTS (SELECT FROM pg_class WHERE oid = ANY (w.leaves) AND relreplident <> 'f'),
      'catalog_rows', ARRAY (
        SELECT json_build_object(
          'kind', kind, 'oid', oid::bigint, 'xid', xid::text::bigint, 'digest', hashtext(contents), 'may_be_undone', may_be_undone)
        FROM (
          SELECT 'publication', p.oid, p.xmin, p::text, true FROM pg_publication p WHERE pubname = $1
          UNION ALL
          SELECT 'membership', member, xid, '', true FROM entries WHERE member IN (w.oid, pg_partition_root(w.oid), w.relnamespace)
          UNION ALL
          -- A change of owner also writes this row, together with the owner's dependency and the table's indexes.
          SELECT 'name', t.oid, t.xmin, t.typowner::text, NOT EXISTS (
              SELECT FROM pg_shdepend d WHERE (d.classid, d.objid, d.deptype) = ('pg_class'::regclass, w.oid, 'o') AND d.xmin = t.xmin
                AND d.dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
              UNION ALL
              SELECT FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid WHERE i.indrelid = w.oid AND c.xmin = t.xmin)
          FROM pg_type t WHERE t.oid = w.reltype
          UNION ALL
          -- A change of replica identity writes the index's row together with the table's.
          SELECT 'identity', i.indexrelid, i.xmin, i::text, i.xmin = t.xmin AND NOT (i.xmin = c.xmin OR i.indisclustered OR i.indisreplident)
          FROM pg_index i JOIN pg_class t ON t.oid = i.indrelid JOIN pg_class c ON c.oid = i.indexrelid
          WHERE i.indrelid = ANY (w.leaves) AND i.indisunique AND NOT i.indisprimary
        ) catalog_row (kind, oid, xid, contents, may_be_undone)),
      'storage', ARRAY (
        SELECT json_build_object(
          'oid', s.oid::bigint,
          'file', s.relfilenode::bigint,
          'changed_xid', s.xmin::text::bigint,
          'attached_xid', (SELECT i.xmin::text::bigint FROM pg_inherits i, pg_depend d
            WHERE i.inhrelid = s.oid AND s.oid <> w.oid AND NOT i.xmin = d.xmin
              AND (d.classid, d.objid, d.deptype) = ('pg_type'::regclass, s.reltype, 'i') LIMIT 1))
        FROM pg_class s WHERE s.oid = ANY (w.leaves)),
      'keys', ARRAY (
        SELECT json_build_object(
          'is_primary', i.indisprimary,
          'is_identity', i.indimmediate AND (i.indisreplident OR i.indisprimary AND w.relreplident = 'd'),
          'is_deferrable', NOT i.indimmediate,
          'columns', ARRAY (SELECT attname FROM pg_attribute
            WHERE attrelid = w.oid AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1]) ORDER BY attname))
        FROM pg_index i WHERE i.indrelid = w.oid AND i.indisunique AND i.indexprs IS NULL),
      'columns', ARRAY (
        SELECT json_build_object(
          'number', a.attnum,
          'name', a.attname,
          'changed_xid', a.xmin::text::bigint,
          'is_captured', coalesce(w.name || '.' || a.attname ~* $8::text, true)
            AND NOT coalesce(w.name || '.' || a.attname ~* $9::text, false),
          'type_name', item.typname,
          'is_enum', item.typtype = 'e',
          'is_array', base.is_array,
          'dimensions', a.attndims,
          'modifier', base.modifier,
          'labels', (SELECT coalesce(json_object_agg(oid, enumlabel), '{}') FROM pg_enum WHERE enumtypid = item.oid),
          -- A label that is newer than the table and the publication may have been added rather than renamed.
          'catalog_rows', ARRAY (
            SELECT json_build_object('kind', 'label', 'oid', e.oid::bigint, 'xid', e.xmin::text::bigint, 'digest', hashtext(e::text),
              'may_be_undone', e.oid < greatest(w.oid, (SELECT oid FROM pg_publication WHERE pubname = $1)))
            FROM pg_enum e WHERE enumtypid = item.oid),
          'is_toastable', a.attstorage <> 'p',
          'generated', a.attgenerated::text,
          'has_nullable_default', NOT a.attnotnull AND a.atthasdef AND a.attgenerated = '',
          'has_backfill', EXISTS (SELECT FROM pg_attribute part
            WHERE part.attrelid = ANY (w.leaves) AND part.attname = a.attname AND part.atthasmissing))
        FROM pg_attribute a
          -- The type beneath any domains and arrays.
          CROSS JOIN LATERAL (
            WITH RECURSIVE chain (oid, modifier, is_array, depth) AS (
              SELECT a.atttypid, a.atttypmod, false, 0
              UNION ALL
              SELECT CASE WHEN t.typtype = 'd' THEN t.typbasetype ELSE t.typelem END,
                greatest(modifier, t.typtypmod), is_array OR t.typtype <> 'd', depth + 1
              FROM chain JOIN pg_type t USING (oid) WHERE t.typtype = 'd' OR t.typcategory = 'A')
            SELECT * FROM chain ORDER BY depth DESC LIMIT 1) base
          JOIN pg_type item ON item.oid = base.oid
        WHERE a.attrelid = w.oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum))
    FROM wanted w ORDER BY w.name))::text
