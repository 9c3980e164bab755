"""What vkpte stores in a .pte beyond ExecuTorch's schema."""
