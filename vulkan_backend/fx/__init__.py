"""Reading FX graphs: nodes, sizes, weights, what the GPU supports, and the way into the IR."""
