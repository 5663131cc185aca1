"""Interactive fiction: the user's story files on Jericho's interpreter, which runs in worker processes."""
