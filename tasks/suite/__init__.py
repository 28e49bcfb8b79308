"""The suite as a whole: its classes by name, and the check that a task keeps its promises."""
