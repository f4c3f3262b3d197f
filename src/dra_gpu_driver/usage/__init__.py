"""Who uses what: pure accounting."""
