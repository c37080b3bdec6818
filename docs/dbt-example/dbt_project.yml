name: bank
profile: bank

flags:
  send_anonymous_usage_stats: false

models:
  bank:
    +materialized: table

seeds:
  bank:
    borrowers:
      # dbt would read Yes and No as booleans.
      +column_types: {overdue: varchar}
