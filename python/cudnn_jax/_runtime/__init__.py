"""Steps, and the extension that plans and launches them. Nothing here imports JAX."""
