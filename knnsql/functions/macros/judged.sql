-- MATERIALIZED, so that the work is done once however its rows are read.
WITH "knn judged" AS MATERIALIZED (SELECT $answer AS answer)
SELECT $columns
FROM (SELECT unnest(from_json(answer, '[["VARCHAR"]]')) AS cells FROM "knn judged")
