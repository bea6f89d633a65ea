"""What becomes of a job, as pure functions. Threads and SQL only carry out the answers given here."""
