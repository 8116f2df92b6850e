"""From requests to results: sequences, batches, sampling and verifying."""
