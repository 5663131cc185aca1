"""ALFWorld without its engine: one interpreter plays the real game files and the generated `household` rooms."""
