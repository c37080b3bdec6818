-- MATERIALIZED, so that the work is done once however many of the columns are read.
WITH "knn done" AS MATERIALIZED (SELECT $row AS result)
SELECT unnest(from_json(result, $types)) FROM "knn done"
