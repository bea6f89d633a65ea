"""A state machine that drives the real store, and an independent model of what it promises."""
