"""One reader for each format. All end in `Columns`, with one row per step."""
