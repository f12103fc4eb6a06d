"""The model as users see it: in the log's own units and column names."""
