"""Code that runs inside other frameworks."""
