CREATE OR REPLACE TEMP MACRO $macro($parameters) AS TABLE
FROM query(knn__bind(knn__statement(), $function, $given));
