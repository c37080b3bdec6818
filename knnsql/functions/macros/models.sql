SELECT
    name,
    is_default AS "default",
    CASE WHEN label = '' THEN 'search' ELSE options ->> 'task' END AS task,
    nullif(label, '') AS label,
    features,
    TRY_CAST(options ->> 'k' AS INTEGER) AS k,
    options ->> 'metric' AS metric,
    table_name AS examples_table
FROM $models
ORDER BY lower(name) ASC
