"""How the built-in models use the engine: the layout of a run, and the sampling of replies."""
