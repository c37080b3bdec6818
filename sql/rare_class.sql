-- A rare class is outvoted even where it lives. Balanced weights give each class the same total say.
CREATE TABLE payments AS
SELECT range AS amount, if(range IN (90, 92), 'fraud', 'honest') AS verdict FROM range(100);

CALL knn_fit('plain', 'payments', label := 'verdict');
CALL knn_fit('balanced', 'payments', label := 'verdict', class_weights := 'balanced');

SELECT
    amount,
    knn_classify(amount, 5, model := 'plain') AS plain,
    knn_classify(amount, 5, model := 'balanced') AS balanced
FROM (VALUES (20), (91)) AS t(amount);
