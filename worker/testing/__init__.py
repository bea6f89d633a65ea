"""Help for testing your own workflows."""
