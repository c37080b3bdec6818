-- MATERIALIZED, so that the fit happens once however many of its findings are read.
WITH "knn fitted" AS MATERIALIZED (SELECT $call AS findings)
SELECT unnest(from_json(findings, $findings)) FROM "knn fitted"
