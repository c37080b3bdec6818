-- MATERIALIZED, so that the work is done once however its rows are read.
WITH "knn done" AS MATERIALIZED (SELECT $rows AS result)
SELECT $columns
FROM (SELECT unnest(from_json(result, '[["VARCHAR"]]')) AS cells FROM "knn done")
