-- The method in plain SQL: measure, rank, count the votes. knn_classify gives the same answers.
CREATE TABLE borrowers AS FROM read_csv('data/borrowers.csv', types = {'overdue': 'VARCHAR'});
CREATE TABLE applicants AS FROM 'data/applicants.csv';

-- rank() <= k lets everyone who ties for the last place vote, which is ties := 'all'.
CALL knn_fit('risk', 'borrowers', label := 'overdue', scale := 'none', ties := 'all');

WITH measured AS (
    SELECT a.id, b.overdue, knn_distance([a.age, a.income], [b.age, b.income]) AS distance
    FROM applicants a, borrowers b
), ranked AS (
    SELECT *, rank() OVER (PARTITION BY id ORDER BY distance) AS rank FROM measured
), counted AS (
    SELECT id, overdue, count(*) AS votes, min(distance) AS nearest FROM ranked WHERE rank <= 3 GROUP BY ALL
), decided AS (
    SELECT id, first(overdue ORDER BY votes DESC, nearest, overdue) AS by_hand FROM counted GROUP BY id
)
SELECT id, by_hand, knn_classify(age, income, 3) AS by_knnsql
FROM decided JOIN applicants USING (id)
ORDER BY id;
