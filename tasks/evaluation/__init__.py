"""Says how good a model is and how sure that is, compares two models, and writes the pages that show it."""
