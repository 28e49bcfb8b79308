"""Turns sources into splits: runs a task on their rows, caches the result, and writes prepared folders."""
