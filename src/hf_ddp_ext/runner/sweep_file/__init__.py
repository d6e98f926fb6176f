"""A sweep file, in the format of Weights & Biases: reading it, and drawing values from it."""
