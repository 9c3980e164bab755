"""From a model to a functional program of the table's operators, and what tracing assumed."""
