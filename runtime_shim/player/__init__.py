"""Records plans on a device, and replays them."""
