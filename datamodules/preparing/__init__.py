"""Turns sources into splits: it runs a task on their rows, caches the result, and writes prepared folders."""
