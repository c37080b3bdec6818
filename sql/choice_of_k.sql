-- The answer depends on k. The origin has two triangles and a square close by, and two more squares further out.
CREATE TABLE shapes AS FROM (VALUES
    (1, 0, 'triangle'), (0, -1.2, 'triangle'), (-1.1, 0.8, 'square'),
    (-2, 1, 'square'), (1.5, 2, 'square'), (4, -3, 'triangle')
) AS t(x, y, shape);

CALL knn_fit('shapes', 'shapes', label := 'shape', scale := 'none');

SELECT k, knn_classify(0, 0, k) AS shape FROM (VALUES (3), (5)) AS t(k);
