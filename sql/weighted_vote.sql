-- One very near example against two far ones. A plain vote counts heads; 1/d² listens to the near one.
CREATE TABLE examples AS FROM (VALUES (1, 'near'), (4, 'far'), (5, 'far')) AS t(x, side);

CALL knn_fit('plain', 'examples', label := 'side');
CALL knn_fit('weighted', 'examples', label := 'side', weights := 'inverse_square');

SELECT knn_classify(0, 3, model := 'plain') AS plain, knn_classify(0, 3, model := 'weighted') AS weighted;
