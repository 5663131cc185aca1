"""From what an agent sees to the action that it takes."""
