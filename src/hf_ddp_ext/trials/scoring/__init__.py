"""The score of a script, or of a function that builds a Trainer, which was not written to give one."""
