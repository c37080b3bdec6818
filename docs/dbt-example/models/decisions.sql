-- depends_on: {{ ref('history') }}
SELECT
    *,
    knn_classify(age, income, 3, model := 'risk') AS overdue,
    knn_proba(age, income, 3, model := 'risk')['Yes'] AS risk
FROM {{ ref('applicants') }}
