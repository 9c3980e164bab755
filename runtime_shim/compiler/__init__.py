"""From a delegate's graph and real shapes to fused launches."""
