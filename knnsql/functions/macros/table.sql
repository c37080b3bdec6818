CREATE OR REPLACE TEMP MACRO knn_$function($parameters) AS TABLE
FROM query(knn__bind(knn__statement(), '$function', $given));
