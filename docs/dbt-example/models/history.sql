{{ config(post_hook=after_commit(
    "CALL knn_fit('risk', '{{ this.schema }}.{{ this.identifier }}', label := 'overdue', replace := true)"
)) }}

SELECT id, age, income, overdue FROM {{ ref('borrowers') }}
