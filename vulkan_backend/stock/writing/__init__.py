"""What the rules write their calls with: the writer, and common sequences of calls."""
