-- The macros that the others are built from. They belong to one connection.

-- Tells Python of the statement that is being bound. txid_current() also makes a prepared statement bind anew.
-- Several of these functions are volatile, so this can only be an argument of query(). In the pass of con.sql() that
-- only binds, the query's id is huge and current_query() is an internal error.
CREATE OR REPLACE TEMP MACRO knn__statement() AS knn__begin(
    $session,
    txid_current(),
    current_transaction_id(),
    current_query_id(),
    CASE WHEN current_query_id() < 1e18 THEN current_query() END,
    current_database(),
    current_schemas(false),
    current_setting('threads'),
    current_setting('immediate_transaction_mode'),
    current_setting('preserve_insertion_order'),
    $settings
);

-- The handle of a scalar call. A subquery or anything volatile would break aliases and lambdas, so the usual form has
-- neither. The type of `choice` picks the other form, for an open transaction, and typeof() then drops its subquery.
CREATE OR REPLACE TEMP MACRO knn__choice(model) AS json_transform(
    'null', to_json(typeof((FROM query(knn__bind(knn__statement(), 'choice', {'model': model})))))
);
CREATE OR REPLACE TEMP MACRO knn__handle
    (choice INTEGER, kind, model) AS knn__committed($session, txid_current(), kind, model)::BIGINT,
    (choice BOOLEAN, kind, model) AS (FROM query(knn__bind(knn__statement(), kind, {'model': model})));

-- A struct of arguments without those that were not given, and with only the model's columns of one that is a row.
CREATE OR REPLACE TEMP MACRO knn__given(arguments, model) AS cast_to_type(
    arguments, json_transform('null', knn__given_type($session, txid_current(), model, typeof(arguments)))
);

-- A row has no name of its own.
CREATE OR REPLACE TEMP MACRO knn__name(r) AS CASE WHEN starts_with(typeof(r), 'STRUCT(') THEN '' ELSE alias(r) END;

CREATE OR REPLACE TEMP MACRO knn_distance(a, b, metric := NULL, p := NULL) AS knn__distance($session, a, b, metric, p);
