-- The numbered rows that Python does not have. If it has them all, the join has nothing on one side, and reads none.
WITH "knn known" AS MATERIALIZED (SELECT $at_hand AS "knn count")
SELECT "knn all".* FROM $source AS "knn all", (FROM "knn known" WHERE "knn count" >= 0)
WHERE "knn number" - "knn count" > 0
