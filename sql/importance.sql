-- Which features earn their place? The last digit of the id says nothing about a borrower.
CREATE TABLE borrowers AS SELECT *, id % 10 AS last_digit FROM 'data/borrowers.csv';
CALL knn_fit('risk', 'borrowers', label := 'overdue');

FROM knn_importance(objective := 'brier');
