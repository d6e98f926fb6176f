"""Checks that stop a search whose values have no effect, or whose data or model has changed."""
