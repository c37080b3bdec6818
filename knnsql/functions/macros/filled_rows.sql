-- The source is read once, so that a row has the same number here as in Python.
WITH "knn rows" AS MATERIALIZED $source
SELECT $columns
FROM (SELECT *, $answer AS "knn answer" FROM "knn rows" AS "knn source")
