CREATE OR REPLACE TEMP MACRO knn_$function($parameters) AS TABLE
FROM query(knn__judge_sql($session, knn__now(), current_database(), current_schemas(false), '$function', $given));
