WITH "knn answered" AS (
    SELECT *, $answer AS "knn answer" FROM $source AS "knn source"
)
SELECT
    * EXCLUDE ("knn answer"),
    CAST("knn answer".prediction AS $prediction_type) AS prediction,
    "knn answer".$support,
    "knn answer".nearest_distance
FROM "knn answered"
