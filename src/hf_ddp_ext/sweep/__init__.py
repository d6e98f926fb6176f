"""`hf-ddp sweep`: a search over the flags of a script, described by a file in the format of Weights & Biases."""
