"""What the tests share: databases, processes, waiting and faults."""
