"""Plays plans on a Vulkan device. It knows no operator."""
