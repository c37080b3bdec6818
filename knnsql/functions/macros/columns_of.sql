-- The first branch has no rows. It is bound first, and only tells Python the columns of the source.
SELECT * EXCLUDE ("knn probe") FROM (
    SELECT typeof((
        SELECT json_transform('null', knn__call($note, typeof("knn source"))) FROM $source AS "knn source"
    )) AS "knn probe"
    WHERE false
    UNION ALL BY NAME
    FROM query(knn__call($resume))
)
