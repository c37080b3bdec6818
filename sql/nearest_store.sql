-- Each customer's nearest store. A latitude and a longitude are compared in kilometres.
SELECT customer_id, neighbor_name AS store, round(distance, 1) AS km
FROM knn_join('data/customers.csv', 'data/stores.csv', features := {'lat': 'latitude', 'lon': 'longitude'});
