"""Finding better policies: from a log, and by acting."""
