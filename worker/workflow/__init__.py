"""What users declare: graphs, steps, retries, limits and typed state. Knows no database."""
