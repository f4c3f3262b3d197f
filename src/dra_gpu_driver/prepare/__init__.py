"""A claim becomes a plan, and the plan becomes a record, grant files and a CDI spec."""
