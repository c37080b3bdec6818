"""`python -m knnsql`."""

from knnsql.cli import main

if __name__ == "__main__":
    main()
