"""Reading batches, and keeping ranks with different amounts of data in step."""
