"""The worker: writers that claim and commit, runners for steps, the lease, the listener and upkeep."""
