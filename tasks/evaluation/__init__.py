"""Evaluation metrics with confidence intervals, comparisons of two models, and their HTML reports."""
