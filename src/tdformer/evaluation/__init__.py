"""From a log to a result: pieces → batches → sums → solve → errors by unit → verdict."""
