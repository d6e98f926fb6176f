"""Talking to the other ranks, with torch alone: the store, joining, and waits that can be interrupted."""
