"""`metric := 'learned'`: learning the distance from labelled rows, applying it, and saying what it found."""
