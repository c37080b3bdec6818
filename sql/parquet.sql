-- Examples and queries both stay in Parquet. A model on a view follows the files behind it.
-- This writes two small files to the current folder.
COPY (FROM read_csv('data/borrowers.csv', types = {'overdue': 'VARCHAR'})) TO 'borrowers.parquet';
COPY (FROM 'data/applicants.csv') TO 'applicants.parquet';

CREATE VIEW borrowers AS FROM 'borrowers.parquet';
CALL knn_fit('risk', 'borrowers', label := 'overdue', scale := 'none');

SELECT id, knn_proba(age, income, 3)['Yes'] AS risk FROM 'applicants.parquet' WHERE risk > 0.5;
