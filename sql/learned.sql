-- Learn the distance from the examples, and set it beside the plain one. Both are judged by five folds, and the
-- distance is learned again for each. A lower Brier score is better.
CREATE TABLE loans AS FROM 'data/loans.csv';

CALL knn_fit('plain', 'loans', label := 'overdue');
CALL knn_fit('learned', 'loans', label := 'overdue', metric := 'learned');

SELECT 'plain' AS model, round(value, 2) AS brier FROM knn_evaluate(model := 'plain', folds := 5) WHERE metric = 'brier'
UNION ALL
SELECT 'learned', round(value, 2) FROM knn_evaluate(model := 'learned') WHERE metric = 'brier'
ORDER BY brier;
