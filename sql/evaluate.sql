-- How good is the model? Each borrower is judged by all the others, and then in five folds.
CALL knn_fit('risk', 'data/borrowers.csv', label := 'overdue');

FROM knn_evaluate();

SELECT metric, loo.value AS leave_one_out, kfold.value AS five_folds
FROM knn_evaluate() AS loo JOIN knn_evaluate(method := 'kfold') AS kfold USING (metric)
WHERE metric IN ('error', 'baseline_error', 'auc')
ORDER BY metric;
