-- A row that cannot be answered keeps one neighbour of NULLs.
WITH "knn listed" AS (
    SELECT *, row_number() OVER () AS "knn row", coalesce($answer, [NULL]) AS "knn list"
    FROM $source AS "knn source"
), "knn spread" AS (
    SELECT
        * EXCLUDE ("knn list"),
        unnest("knn list") AS "knn neighbor",
        unnest(range(len("knn list"))) AS "knn place"
    FROM "knn listed"
)
SELECT
    * EXCLUDE ("knn row", "knn neighbor", "knn place"),
    CASE WHEN "knn neighbor" IS NOT NULL THEN $ranking OVER (PARTITION BY "knn row" ORDER BY $ranked_by ASC) END AS rank,
    "knn neighbor".distance,
    CAST("knn neighbor".id AS $id_type) AS neighbor_id,
    CAST("knn neighbor".label AS $label_type) AS neighbor_label
FROM "knn spread"
ORDER BY "knn row" ASC, "knn place" ASC
