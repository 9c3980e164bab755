"""From the IR to bytes: the VK00 graph, named data, the host's program and debug information."""
