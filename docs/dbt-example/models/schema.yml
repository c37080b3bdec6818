models:
  - name: decisions
    description: Each applicant, with the vote of the three most similar borrowers. The seeds are made up.
    columns:
      - name: overdue
        data_tests: [not_null]
