-- A temp table, data frame or WITH clause: only the caller sees its rows, so they are passed whole.
knn__fit_rows(
    $session,
    $request,
    (
        SELECT count(*) > 0 AND NOT bool_or(temporary) FROM duckdb_tables()
        WHERE lower(table_name) = lower($name)
            AND (temporary OR $anywhere OR (database_name = current_database() AND schema_name = current_schema()))
    ),
    (SELECT typeof(any_value("knn source")) FROM (FROM $source LIMIT 0) AS "knn source"),
    (SELECT list(r ORDER BY n ASC) FROM (SELECT "knn source" AS r, row_number() OVER () AS n FROM $source AS "knn source"))
)
