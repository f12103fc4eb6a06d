"""Value functions: their features, LSTD, the TD layers, and critics."""
