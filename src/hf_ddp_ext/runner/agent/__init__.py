"""Each rank of a sweep is an agent. It never runs the script or touches a GPU, but starts a child for each run."""
