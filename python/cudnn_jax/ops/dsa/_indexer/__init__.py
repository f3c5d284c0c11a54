"""The cheap scores by which a query picks its keys."""
