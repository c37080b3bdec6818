-- A row that cannot be answered keeps one neighbour of NULLs. "knn before" counts the neighbours of earlier rows.
WITH "knn listed" AS (
    SELECT *, coalesce($answer, [NULL]) AS "knn list" FROM $source AS "knn source"
), "knn counted" AS (
    SELECT *, sum(len("knn list")) OVER (ROWS UNBOUNDED PRECEDING)::BIGINT - len("knn list") AS "knn before"
    FROM "knn listed"
), "knn spread" AS (
    SELECT * EXCLUDE ("knn list"), unnest("knn list") AS "knn neighbor" FROM "knn counted"
), "knn numbered" AS (
    SELECT *, row_number() OVER () - "knn before" AS "knn place" FROM "knn spread"
)
SELECT
    * EXCLUDE ("knn before", "knn neighbor", "knn place"),
    CASE WHEN "knn neighbor" IS NOT NULL THEN $rank END AS rank,
    "knn neighbor".distance,
    CAST("knn neighbor".id AS $id_type) AS neighbor_id,
    CAST("knn neighbor".label AS $label_type) AS neighbor_label
FROM "knn numbered"
$order
