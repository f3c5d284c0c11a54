"""From an op's declaration to its primitives, their transformation rules and their lowering."""
