"""The levels of a bilevel problem: their specifications, their state, and the pure step."""
