-- Will an applicant fall behind? Ask the three past borrowers who are most like them.
CREATE TABLE borrowers AS FROM read_csv('data/borrowers.csv', types = {'overdue': 'VARCHAR'});
CREATE TABLE applicants AS FROM 'data/applicants.csv';

-- Years and thousands are of a like size here, so they are compared as they are.
CALL knn_fit('risk', 'borrowers', label := 'overdue', scale := 'none');

-- Who votes on the applicant aged 42? Two were overdue and one was not.
FROM knn_neighbors('applicants', k := 3) WHERE age = 42;

SELECT *, knn_classify(age, income, 3) AS overdue, round(knn_proba(age, income, 3)['Yes'], 2) AS risk
FROM applicants;
