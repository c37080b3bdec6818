-- PostgreSQL's catalog, as queries of DuckDB's. Nothing here is ever created: catalog.py puts each view that a client's
-- query needs into its WITH clause, and each macro in place of its calls. A view comes after those that it reads.
-- Helpers are named pg__. Two of them, pg__types and pg__settings, come from catalog.py.

CREATE VIEW pg_namespace AS
SELECT oid, schema_name AS nspname, 10 AS nspowner, NULL::TEXT[] AS nspacl
FROM duckdb_schemas() WHERE database_name = current_database()
UNION ALL VALUES (11, 'pg_catalog', 10, NULL);

CREATE VIEW pg_database AS
SELECT database_oid AS oid, database_name AS datname, 10 AS datdba, 6 AS encoding, 'c' AS datlocprovider,
    false AS datistemplate, true AS datallowconn, -1 AS datconnlimit, 1663 AS dattablespace, 'C' AS datcollate,
    'C' AS datctype, NULL::TEXT AS daticulocale, NULL::TEXT[] AS datacl
FROM duckdb_databases() WHERE database_name = current_database();

CREATE VIEW pg_roles AS
SELECT 10 AS oid, 'knnsql' AS rolname, false AS rolsuper, true AS rolinherit, false AS rolcreaterole,
    false AS rolcreatedb, true AS rolcanlogin, false AS rolreplication, -1 AS rolconnlimit,
    NULL::TIMESTAMPTZ AS rolvaliduntil, false AS rolbypassrls;

CREATE VIEW pg_user AS
SELECT rolname AS usename, oid AS usesysid, rolsuper AS usesuper FROM pg_roles;

CREATE VIEW pg_am AS
SELECT * FROM (VALUES (2, 'duckdb', 't'), (403, 'art', 'i')) methods(oid, amname, amtype);

CREATE VIEW pg_settings AS
SELECT * FROM pg__settings
UNION ALL VALUES ('max_index_keys', '32'), ('default_table_access_method', 'duckdb');

CREATE VIEW pg_type AS
SELECT *, 11 AS typnamespace, 10 AS typowner, 'b' AS typtype, ',' AS typdelim, 0 AS typrelid, 0 AS typbasetype,
    -1 AS typtypmod, 0 AS typndims, 0 AS typcollation, false AS typnotnull, NULL::TEXT AS typdefault
FROM (
    SELECT oid, name AS typname, size AS typlen, 0 AS typelem, array_oid AS typarray, name || 'in' AS typinput
    FROM pg__types
    UNION ALL SELECT array_oid, '_' || name, -1, oid, 0, 'array_in' FROM pg__types
);

CREATE VIEW pg__type_names AS
SELECT unnest([oid, array_oid]) AS oid, unnest([name, '_' || name]) AS name, unnest([title, title || '[]']) AS title
FROM (
    SELECT *, coalesce(MAP {
        'bool': 'boolean', 'int2': 'smallint', 'int4': 'integer', 'int8': 'bigint', 'float4': 'real',
        'float8': 'double precision', 'time': 'time without time zone', 'timetz': 'time with time zone',
        'timestamp': 'timestamp without time zone', 'timestamptz': 'timestamp with time zone'
    }[name], name) AS title
    FROM pg__types
);

-- Each column with the type that it is sent as. A list in a list is JSON, and a type that PostgreSQL lacks is text.
CREATE VIEW pg__columns AS
SELECT c.*, coalesce(if(is_list, t.array_oid, t.oid), if(is_list, 1009, 25)) AS type_oid,
    if(is_list, -1, coalesce(t.size, -1)) AS size
FROM (
    SELECT table_oid, column_name, column_index, column_default, is_nullable, is_generated, comment, numeric_precision,
        numeric_scale, data_type LIKE '%]' AS is_list,
        if(regexp_matches(data_type, '\]\[\d*\]$'), 'list', lower(regexp_extract(data_type, '^[^(\[]*'))) AS id
    FROM duckdb_columns() WHERE database_name = current_database()
) c LEFT JOIN (SELECT *, unnest(ids) AS id FROM pg__types) t USING (id);

CREATE VIEW pg__tables AS
SELECT *, if(schema_name = 'main', '', quote_ident(schema_name) || '.') || quote_ident(name) AS title
FROM (
    SELECT table_oid AS oid, table_name AS name, schema_oid, schema_name, database_name, comment, 'r' AS kind,
        estimated_size, column_count, check_constraint_count AS checks, index_count, NULL AS definition
    FROM duckdb_tables()
    UNION ALL
    SELECT view_oid, view_name, schema_oid, schema_name, database_name, comment, 'v', -1, column_count, 0, 0,
        regexp_replace(sql, '^(?:"[^"]*"|[^"])*? AS ', '')
    FROM duckdb_views()
    UNION ALL
    SELECT sequence_oid, sequence_name, schema_oid, schema_name, database_name, comment, 'S', 1, 0, 0, 0, NULL
    FROM duckdb_sequences()
) WHERE database_name = current_database();

CREATE VIEW pg__column_lists AS
SELECT table_oid, list(column_name ORDER BY column_index) AS names,
    list(lower(column_name) ORDER BY column_index) AS folded,
    list(quote_ident(column_name) ORDER BY column_index) AS titles
FROM duckdb_columns() WHERE database_name = current_database() GROUP BY table_oid;

-- DuckDB gives no oid to a constraint or to its index, so they are numbered from 1,000,000,000 and 1,500,000,000.
CREATE VIEW pg__constraints AS
SELECT 1000000000 + row_number() OVER (ORDER BY c.table_oid, constraint_index) AS oid, constraint_name AS name,
    c.schema_oid, c.table_oid, lower(constraint_type[1]) AS kind, coalesce(r.oid, 0) AS target,
    [list_position(own.folded, lower(n))::INT2 FOR n IN constraint_column_names] AS keys,
    [list_position(other.folded, lower(n))::INT2 FOR n IN referenced_column_names] AS target_keys,
    if(constraint_type = 'CHECK', 'CHECK (' || expression || ')', concat(
        constraint_type, ' (', array_to_string(list_select(own.titles, keys), ', '), ')',
        ' REFERENCES ' || r.title || '(' || array_to_string(list_select(other.titles, target_keys), ', ') || ')'
    )) AS definition
FROM duckdb_constraints() c
JOIN pg__column_lists own USING (table_oid)
LEFT JOIN pg__tables r ON r.schema_oid = c.schema_oid AND lower(r.name) = lower(referenced_table) AND r.kind = 'r'
LEFT JOIN pg__column_lists other ON other.table_oid = r.oid
WHERE constraint_type <> 'NOT NULL';

-- A key is a column's number, or 0 for an expression.
CREATE VIEW pg__indexes AS
SELECT * FROM (
    SELECT oid + 500000000 AS oid, name, schema_oid, table_oid, true AS is_unique, kind = 'p' AS is_primary, keys,
        list_select(titles, keys) AS parts, NULL AS comment
    FROM pg__constraints JOIN pg__column_lists USING (table_oid) WHERE kind IN ('p', 'u')
    UNION ALL
    SELECT index_oid, index_name, schema_oid, table_oid, is_unique, false,
        [coalesce(list_position(folded, lower(trim(e, '"'))), 0)::INT2 FOR e IN expressions::TEXT[]],
        expressions::TEXT[], comment
    FROM duckdb_indexes() JOIN pg__column_lists USING (table_oid)
);

CREATE VIEW pg__index_texts AS
SELECT i.oid, list_prepend(concat(
    'CREATE ', if(is_unique, 'UNIQUE ', ''), 'INDEX ', quote_ident(i.name), ' ON ', t.title,
    ' USING art (', array_to_string(parts, ', '), ')'
), parts) AS texts
FROM pg__indexes i JOIN pg__tables t ON t.oid = i.table_oid;

-- psql looks for foreign keys only in a table that has triggers.
CREATE VIEW pg_class AS
SELECT *, 10 AS relowner, 0 AS reltype, 0 AS reloftype, 0 AS reltablespace, 0 AS reltoastrelid, 0 AS relpages,
    CASE relkind WHEN 'r' THEN 2 WHEN 'i' THEN 403 ELSE 0 END AS relam, 'p' AS relpersistence, 'd' AS relreplident,
    relkind = 'r' AND relhasindex AS relhastriggers, false AS relhasrules, false AS relhassubclass,
    false AS relrowsecurity, false AS relforcerowsecurity, false AS relispartition, false AS relisshared,
    NULL::TEXT AS relpartbound, NULL::TEXT[] AS relacl, NULL::TEXT[] AS reloptions
FROM (
    SELECT oid, name AS relname, schema_oid AS relnamespace, kind AS relkind, estimated_size::FLOAT AS reltuples,
        column_count AS relnatts, checks AS relchecks, index_count > 0 AS relhasindex
    FROM pg__tables
    UNION ALL SELECT oid, name, schema_oid, 'i', -1, len(keys), 0, false FROM pg__indexes
);

CREATE VIEW pg_attribute AS
SELECT *, '' AS attidentity, false AS attisdropped, 0 AS attcollation, -1 AS attstattarget, 'p' AS attstorage,
    '' AS attcompression, true AS attislocal, 0 AS attinhcount, NULL::TEXT[] AS attacl, NULL::TEXT[] AS attoptions
FROM (
    SELECT table_oid AS attrelid, column_name AS attname, column_index::INT2 AS attnum, type_oid AS atttypid,
        size AS attlen, is_list::INT AS attndims, NOT is_nullable AS attnotnull,
        if(id = 'decimal' AND NOT is_list, numeric_precision * 65536 + numeric_scale + 4, -1) AS atttypmod,
        column_default IS NOT NULL AS atthasdef, if(is_generated, 'v', '') AS attgenerated
    FROM pg__columns
    UNION ALL
    SELECT oid, coalesce(column_name, 'expr'), n::INT2, coalesce(type_oid, 25), coalesce(size, -1), 0, false, -1,
        false, ''
    FROM (SELECT oid, table_oid, unnest(keys) AS column_index, generate_subscripts(keys, 1) AS n FROM pg__indexes)
    LEFT JOIN pg__columns USING (table_oid, column_index)
);

CREATE VIEW pg_attrdef AS
SELECT table_oid AS adrelid, column_index AS adnum, column_default AS adbin
FROM pg__columns WHERE column_default IS NOT NULL;

CREATE VIEW pg_index AS
SELECT oid AS indexrelid, table_oid AS indrelid, len(keys) AS indnatts, len(keys) AS indnkeyatts,
    is_unique AS indisunique, is_primary AS indisprimary, keys AS indkey, [0 FOR k IN keys] AS indclass,
    [0 FOR k IN keys] AS indoption, if(0 IN keys, array_to_string(parts, ', '), NULL) AS indexprs,
    NULL::TEXT AS indpred, true AS indisvalid, true AS indisready, true AS indimmediate, false AS indisclustered,
    false AS indisexclusion, false AS indisreplident, false AS indnullsnotdistinct
FROM pg__indexes;

CREATE VIEW pg_constraint AS
SELECT c.oid, c.name AS conname, c.schema_oid AS connamespace, c.kind AS contype, c.table_oid AS conrelid,
    coalesce(if(c.kind IN ('p', 'u'), c.oid, k.oid) + 500000000, 0) AS conindid, c.target AS confrelid,
    c.keys AS conkey, if(c.kind = 'f', c.target_keys, NULL) AS confkey, 0 AS contypid, 0 AS conparentid,
    'a' AS confupdtype, 'a' AS confdeltype, 's' AS confmatchtype, false AS condeferrable, false AS condeferred,
    true AS convalidated, true AS conislocal
FROM pg__constraints c LEFT JOIN (
    SELECT table_oid, list_sort(keys) AS keys, min(oid) AS oid FROM pg__constraints WHERE kind IN ('p', 'u')
    GROUP BY ALL
) k ON k.table_oid = c.target AND k.keys = list_sort(c.target_keys);

CREATE VIEW pg_description AS
SELECT *, 1259 AS classoid FROM (
    SELECT oid AS objoid, 0 AS objsubid, comment AS description FROM pg__tables
    UNION ALL SELECT table_oid, column_index, comment FROM pg__columns
    UNION ALL SELECT index_oid, 0, comment FROM duckdb_indexes() WHERE database_name = current_database()
) WHERE description IS NOT NULL;

CREATE VIEW pg_sequence AS
SELECT sequence_oid AS seqrelid, 20 AS seqtypid, start_value AS seqstart, increment_by AS seqincrement,
    max_value AS seqmax, min_value AS seqmin, 1 AS seqcache, cycle AS seqcycle
FROM duckdb_sequences() WHERE database_name = current_database();

CREATE VIEW pg_tables AS
SELECT schema_name AS schemaname, name AS tablename, 'knnsql' AS tableowner, NULL::TEXT AS tablespace,
    index_count > 0 AS hasindexes, false AS hasrules, false AS hastriggers, false AS rowsecurity
FROM pg__tables WHERE kind = 'r';

CREATE VIEW pg_views AS
SELECT schema_name AS schemaname, name AS viewname, 'knnsql' AS viewowner, definition FROM pg__tables WHERE kind = 'v';

CREATE VIEW pg_indexes AS
SELECT t.schema_name AS schemaname, t.name AS tablename, i.name AS indexname, NULL::TEXT AS tablespace,
    texts[1] AS indexdef
FROM pg__indexes i JOIN pg__index_texts USING (oid) JOIN pg__tables t ON t.oid = i.table_oid;

-- Every name by which a relation can be given.
CREATE VIEW pg__relation_names AS
SELECT DISTINCT ON (name) * FROM (
    SELECT oid, title, unnest([
        lower(concat(s, n)) FOR s IN [schema_name || '.', if(schema_name = 'main', '', schema_name || '.')]
    ]) AS name
    FROM (SELECT oid, title, schema_name, name AS n FROM pg__tables)
    UNION ALL
    SELECT oid, name, unnest([name, 'pg_catalog.' || name]) FROM (VALUES
        (1247, 'pg_type'), (1255, 'pg_proc'), (1259, 'pg_class'), (2606, 'pg_constraint'), (2615, 'pg_namespace')
    ) catalogs(oid, name)
);

-- What DuckDB does not have, or what is not listed. The columns are those that clients read in outer joins.
CREATE TABLE pg_auth_members (roleid BIGINT, member BIGINT);
CREATE TABLE pg_collation (oid BIGINT, collname TEXT, collnamespace BIGINT);
CREATE TABLE pg_cursors (name TEXT, statement TEXT);
CREATE TABLE pg_depend (classid BIGINT, objid BIGINT, refclassid BIGINT, refobjid BIGINT, deptype TEXT);
CREATE TABLE pg_enum (oid BIGINT, enumtypid BIGINT, enumsortorder FLOAT, enumlabel TEXT);
CREATE TABLE pg_extension (oid BIGINT, extname TEXT, extnamespace BIGINT);
CREATE TABLE pg_foreign_table (ftrelid BIGINT, ftserver BIGINT);
CREATE TABLE pg_inherits (inhrelid BIGINT, inhparent BIGINT, inhseqno INT);
CREATE TABLE pg_matviews (schemaname TEXT, matviewname TEXT);
CREATE TABLE pg_opclass (oid BIGINT, opcname TEXT, opcdefault BOOL);
CREATE TABLE pg_policy (oid BIGINT, polrelid BIGINT);
CREATE TABLE pg_proc (oid BIGINT, proname TEXT, pronamespace BIGINT);
CREATE TABLE pg_publication (oid BIGINT, pubname TEXT);
CREATE TABLE pg_rewrite (oid BIGINT, ev_class BIGINT);
CREATE TABLE pg_statistic_ext (oid BIGINT, stxrelid BIGINT);
CREATE TABLE pg_tablespace (oid BIGINT, spcname TEXT);
CREATE TABLE pg_trigger (oid BIGINT, tgrelid BIGINT);

-- A macro keeps its arguments outside its subqueries, where their names could mean other columns. It ignores those
-- that it has no name for, and takes a missing one as NULL.
CREATE MACRO quote_ident(x) AS
if(regexp_full_match(x, '[a-z_][a-z0-9_]*'), x, '"' || replace(x, '"', '""') || '"');
CREATE MACRO to_regclass(x) AS
coalesce(try_cast(x AS BIGINT),
    (SELECT map(list(name), list(oid)) FROM pg__relation_names)[lower(replace(x::TEXT, '"', ''))]);
CREATE MACRO pg__regclass_name(x) AS
(SELECT map(list(oid), list(title)) FROM (SELECT DISTINCT oid, title FROM pg__relation_names))[x];
CREATE MACRO to_regtype(x) AS
coalesce(try_cast(x AS BIGINT), (SELECT map(list(name), list(oid)) FROM (
    SELECT oid, name FROM pg__type_names UNION SELECT oid, title FROM pg__type_names
))[lower(x::TEXT)]);
CREATE MACRO pg__regtype_name(x) AS
(SELECT map(list(oid), list(title)) FROM pg__type_names)[x];
CREATE MACRO to_regnamespace(x) AS
coalesce(try_cast(x AS BIGINT), (SELECT map(list(nspname), list(oid)) FROM pg_namespace)[trim(x::TEXT, '"')]);
CREATE MACRO pg__regnamespace_name(x) AS
(SELECT map(list(oid), list(nspname)) FROM pg_namespace)[x];
CREATE MACRO format_type(x, y) AS
pg__regtype_name(x) || if(x = 1700 AND y >= 4, concat('(', (y - 4) // 65536, ',', (y - 4) % 65536, ')'), '');
CREATE MACRO pg_table_is_visible(x) AS
list_contains(
    (SELECT list(c.oid) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace AND nspname = 'main'), x::BIGINT);
CREATE MACRO pg_get_constraintdef(x) AS
(SELECT map(list(oid), list(definition)) FROM pg__constraints)[x::BIGINT];
CREATE MACRO pg_get_indexdef(x, y) AS
(SELECT map(list(oid), list(texts)) FROM pg__index_texts)[x::BIGINT][coalesce(y, 0) + 1];
CREATE MACRO pg_get_viewdef(x) AS
(SELECT map(list(oid), list(definition)) FROM pg__tables)[to_regclass(x)];
CREATE MACRO col_description(x, y) AS
(SELECT map(list(objoid || '.' || objsubid), list(description)) FROM pg_description)[concat(x, '.', y)];
CREATE MACRO obj_description(x) AS col_description(x, 0);
CREATE MACRO current_setting(x) AS (SELECT map(list(name), list(setting)) FROM pg_settings)[lower(x)];
CREATE MACRO version() AS 'PostgreSQL ' || current_setting('server_version');
CREATE MACRO current_schemas(x) AS if(x, ['pg_catalog', 'main'], ['main']);
CREATE MACRO _pg_expandarray(x) AS unnest(list_transform(x, lambda item, place: {'x': item, 'n': place}));
CREATE MACRO array_upper(x) AS nullif(len(x), 0);
CREATE MACRO array_lower(x) AS if(len(x) > 0, 1, NULL);
CREATE MACRO pg_get_keywords() AS SELECT keyword_name AS word FROM duckdb_keywords();
CREATE MACRO pg_get_expr(x) AS x;
CREATE MACRO pg_partition_ancestors(x) AS to_regclass(x);
CREATE MACRO pg_get_userbyid() AS 'knnsql';
CREATE MACRO pg_encoding_to_char() AS 'UTF8';
CREATE MACRO pg_get_serial_sequence() AS NULL::TEXT;
CREATE MACRO pg_table_size() AS NULL::BIGINT;
CREATE MACRO pg_relation_size() AS NULL::BIGINT;
CREATE MACRO pg_total_relation_size() AS NULL::BIGINT;
CREATE MACRO pg_database_size() AS NULL::BIGINT;
