"""Teaching models."""
