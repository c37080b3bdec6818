-- Why did each applicant get that answer? The three borrowers who voted, in their own units.
CALL knn_fit('risk', 'data/borrowers.csv', label := 'overdue');

WITH voted AS (
    SELECT id, unnest(knn_explain(age, income, 3).voters) AS voter FROM 'data/applicants.csv'
)
SELECT id, voter.rank, voter.id AS borrower, voter.features.age, voter.features.income, voter.label, voter.vote
FROM voted
ORDER BY id, voter.rank, borrower;
