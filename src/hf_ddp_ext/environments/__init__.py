"""Where this process stands in its job, and how to reach the others. No torch here."""
