"""Play a task set under seeds and selectors, and measure it."""
