-- The source's other columns never reach Python.
SELECT list(cast_to_type("knn source", json_transform('null', knn__test_type($pin, typeof("knn source")))))
FROM $source AS "knn source"
