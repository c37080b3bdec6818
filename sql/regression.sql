-- The price of a flat from the three most like it in area. The median shrugs off the one dear flat.
CREATE TABLE flats AS FROM (VALUES (30, 100), (40, 130), (45, 140), (50, 450), (80, 260)) AS t(area, price);

CALL knn_fit('mean', 'flats', label := 'price', task := 'regress');
CALL knn_fit('median', 'flats', label := 'price', task := 'regress', average := 'median');

SELECT knn_regress(44, 3, model := 'mean') AS mean, knn_regress(44, 3, model := 'median') AS median;
