-- Predict each row without itself. Those whose own label gets the fewest votes are the likeliest to be wrong.
CREATE TABLE parcels AS
SELECT range AS grams, if(range < 50 OR range = 80, 'letter', 'packet') AS class FROM range(100);

CALL knn_fit('post', 'parcels', label := 'class');

SELECT grams, class, prediction, label_proba FROM knn_cross_predict() ORDER BY label_proba, grams LIMIT 3;
