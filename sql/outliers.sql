-- Which sales are unlike the others of their district? An ordinary row has a lof near 1. Sale 417 was mistyped.
CALL knn_fit('sales', 'data/sales.csv', features := ['area', 'price'], same := ['district']);

SELECT id, area, price, lof > 10 AS is_far_out FROM knn_outliers(model := 'sales') ORDER BY lof DESC LIMIT 5;
