"""The Vulkan delegate's blob, and the graph inside it."""
