SELECT
    name,
    is_default AS "default",
    options ->> 'task' AS task,
    label,
    features,
    (options ->> 'k')::INTEGER AS k,
    options ->> 'metric' AS metric,
    table_name AS examples_table
FROM $models
ORDER BY lower(name) ASC
