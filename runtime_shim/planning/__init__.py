"""Launches, their encoding as dispatches, and places for activations. No device is used."""
