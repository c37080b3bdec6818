-- The macros of one connection. A scalar one holds no subquery and nothing volatile, which would break aliases
-- and lambdas. txid_current() ties a model's version to the transaction, and makes prepared statements bind anew.

-- The transaction's number, once the side cursor has the settings that can change what a view holds.
CREATE OR REPLACE TEMP MACRO knn__now() AS knn__settings($session, txid_current(), $settings);

CREATE OR REPLACE TEMP MACRO knn__token(model) AS knn__pin($session, knn__now(), current_database(), model);

-- json_transform('null', type) is a NULL of a type that is worked out at bind time.
CREATE OR REPLACE TEMP MACRO knn__typed(answer, model, kind) AS cast_to_type(
    answer, json_transform('null', knn__result_type($session, txid_current(), current_database(), model, kind))
);

CREATE OR REPLACE TEMP MACRO knn__proba_key(model) AS knn__map_key($session, txid_current(), current_database(), model);

-- A struct of arguments without those that were not given, and with only the features of one that is a row.
CREATE OR REPLACE TEMP MACRO knn__given(arguments, model, added) AS cast_to_type(
    arguments,
    json_transform('null', knn__given_type($session, txid_current(), current_database(), model, typeof(arguments), added))
);

-- A row has no name of its own.
CREATE OR REPLACE TEMP MACRO knn__name(r) AS CASE WHEN starts_with(typeof(r), 'STRUCT(') THEN '' ELSE alias(r) END;

CREATE OR REPLACE TEMP MACRO knn_distance(a, b, metric := NULL, p := NULL) AS knn__distance($session, a, b, metric, p);

CREATE OR REPLACE TEMP MACRO knn_predict(source, k := NULL, model := NULL) AS TABLE
FROM query(knn__predict_sql($session, knn__now(), current_database(), current_schemas(false), model, source, k));

CREATE OR REPLACE TEMP MACRO knn_neighbors(source, k := NULL, with_ties := false, model := NULL) AS TABLE
FROM query(knn__neighbors_sql(
    $session, knn__now(), current_database(), current_schemas(false), model, source, k, with_ties
));

CREATE OR REPLACE TEMP MACRO knn_fit(name, source, $option_parameters, "replace" := false) AS TABLE
FROM query(knn__fit_sql(
    $session, knn__now(), current_database(), current_schemas(false), name, source, $option_values, "replace"
));

CREATE OR REPLACE TEMP MACRO knn_use(name) AS TABLE
WITH done AS MATERIALIZED (SELECT knn__change($session, current_database(), 'use', name) AS default_model) FROM done;

CREATE OR REPLACE TEMP MACRO knn_drop(name) AS TABLE
WITH done AS MATERIALIZED (SELECT knn__change($session, current_database(), 'drop', name) AS dropped) FROM done;
