-- Flat 2 has no rent, and flat 5 no heating. Each gap is filled from the two flats that are nearest in area.
-- An integer gets their median, the lower of two.
CREATE TABLE flats AS
FROM (VALUES
    (1, 40, 600, 'electric'), (2, 45, NULL, 'electric'), (3, 50, 700, 'electric'),
    (4, 90, 1200, 'gas'), (5, 95, 1300, NULL), (6, 110, 1500, 'gas')
) AS t(id, area, rent, heating);

FROM knn_impute('flats', k := 2, features := ['area']) WHERE id IN (2, 5);
