"""Each way to get from a log and some policies to estimates of their values."""
