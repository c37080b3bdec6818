-- Every k and weighting, scored from one search, and the best of them.
CALL knn_fit('risk', 'data/borrowers.csv', label := 'overdue');

PIVOT knn_tune(max_k := 15) ON weights IN ('uniform', 'distance', 'inverse_square') USING first(score) GROUP BY k ORDER BY k;

SELECT k, weights, score FROM knn_tune(max_k := 15) WHERE best;
