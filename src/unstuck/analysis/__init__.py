"""Statistics, diagnostics and the report, from run folders."""
