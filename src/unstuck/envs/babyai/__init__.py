"""BabyAI as text: minigrid makes the levels and judges the missions; the view, the actions and the expert are here."""
