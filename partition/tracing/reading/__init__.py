"""A jaxpr as one flat list of equations, and the indices that the host can work out."""
