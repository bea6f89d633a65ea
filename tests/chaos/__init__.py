"""A seeded storm of faults over the prior-authorisation workflow, and a checker for what it leaves."""
