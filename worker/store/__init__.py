"""All SQL, as named statements; connections; migrations."""
