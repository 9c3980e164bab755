"""The harness behind `vkpte bench`."""
