-- Which mistakes does it make? A line for each true class, and a column for each answer.
CALL knn_fit('risk', 'data/borrowers.csv', label := 'overdue');

PIVOT knn_confusion() ON predicted IN ('No', 'Yes') USING coalesce(sum(count), 0) ORDER BY actual;
