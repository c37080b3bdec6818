-- The strictest threshold that still catches four in five of the overdue borrowers.
CALL knn_fit('risk', 'data/borrowers.csv', label := 'overdue');

FROM knn_thresholds(positive := 'Yes', k := 9) WHERE recall >= 0.8 ORDER BY threshold DESC LIMIT 1;
