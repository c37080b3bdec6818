-- Being nearest is not mutual: A is the nearest to B, but the nearest to A is C.
CREATE TABLE points AS FROM (VALUES ('A', 3), ('B', 0), ('C', 4)) AS t(name, x);

CALL knn_fit('points', 'points', label := 'name', scale := 'none');

-- Each point finds itself first, so its nearest other point has rank 2.
SELECT name, neighbor_label AS nearest, distance FROM knn_neighbors('points', k := 2) WHERE rank = 2;
