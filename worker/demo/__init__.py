"""The demo: a prior-authorisation workflow, stand-in portals, and a story told with them."""
