bank:
  target: local
  outputs:
    local:
      type: duckdb
      path: bank.duckdb
      threads: 2
      plugins:
        - module: knnsql.dbt
