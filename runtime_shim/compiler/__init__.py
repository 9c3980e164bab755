"""Takes a graph and a profile of a device, and gives a plan. It uses no device."""
