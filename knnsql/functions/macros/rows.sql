SELECT * EXCLUDE ("knn answer"), $columns
FROM (SELECT *, $answer AS "knn answer" FROM $source AS "knn source")
